// The form that forks a decision. Forks and typed replies last as long as the page does.

const forkChoices = { checkpoint: null, count: 1 };
const forksByTree = new Map(), drafts = new Map();
let tries = 0;

// A step that is made again has another stamp, and none of the old forks.
function forksOf({ key, stamp }) {
  if (!forksByTree.has(key + stamp)) forksByTree.set(key + stamp, []);
  return forksByTree.get(key + stamp);
}

function whyNoFork(node) {
  if (tree.rollback) return "This step was rolled back, so it cannot be forked.";
  return node.origin ? "This is a fork, and is not stored. Choose a stored decision to fork again." : lastOf(node).notes.no_fork;
}

function forkForm(node) {
  const own = tree, stage = stageAt(runs[own.run], own.step), draft = `${own.key} ${node.id}`;
  const nameOf = (step) => (step ? `checkpoint ${step}${stage.name && ` of ${stage.name}`}` : stage.offset ? `the model that began ${stage.name}` : "the starting model");
  const checkpoint = html("select", { name: "checkpoint" }, [...stage.checkpoints].reverse().concat(0).map((step) =>
    html("option", { value: step, selected: step === forkChoices.checkpoint ? "" : null }, nameOf(step))));
  const count = html("input", { name: "count", type: "number", min: 1, max: 16, required: "", value: forkChoices.count });
  const reply = html("textarea", { name: "reply", rows: 2, "aria-label": "A reply of your own", placeholder: "Type a reply, or leave this empty to sample one" });
  reply.value = drafts.get(draft) ?? "";
  const [button, said] = [html("button", { class: "main" }, "Fork"), html("span", { role: "status", class: "quiet" })];
  const remember = () => {
    Object.assign(forkChoices, { checkpoint: Number(checkpoint.value), count: Number(count.value) });
    drafts.set(draft, reply.value);
  };
  const submit = async (event) => {
    event.preventDefault();
    remember();
    button.disabled = true;
    put(said, "Playing… A checkpoint takes a while to load the first time.");
    try {
      const order = { ...forkChoices, step: own.step, decision: node.id, reply: reply.value || null, seed: tries++ };
      const decisions = (await ask(`/${own.run}/fork`, order)).filter((one) => !own.byId.has(one.id));
      const origin = `Fork ${forksOf(own).length + 1}: ${order.reply ? "typed, then " : ""}${nameOf(order.checkpoint)}`;
      forksOf(own).push({ decisions, beside: node.id, origin });
      if (tree?.key !== own.key || tree.stamp !== own.stamp) return;
      graft(decisions, tree.byId.get(node.id), origin);
      location.hash = link({ decision: decisions[0].id, end: lastOf(tree.byId.get(decisions[0].id)).id });
    } catch (error) {
      put(said, html("span", { class: "error" }, error.message));
      button.disabled = false;
    }
  };
  return html("form", { id: "fork", onsubmit: submit, oninput: remember }, reply,
    html("label", {}, "Play on with ", checkpoint), html("label", {}, count, " times"), button, said,
    isKnown(node.notes.request) && html("p", { class: "quiet" }, "A fork runs your agent again from its start, so its tools run again."));
}
