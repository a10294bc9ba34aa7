// One decision: what the agent saw, its reply beside its siblings', and the form that forks it.

const PICTURES = ["picture", "picture_after"];
const forkDraft = { checkpoint: null, count: 1 };

function drawDecision(node) {
  const siblings = siblingsOf(node);
  const stored = siblings.filter((one) => !one.origin);
  const earlier = pathTo(node).slice(0, -1);
  const row = html("div", { class: `siblings scroll${siblings.some((one) => one.text.length > 40) ? " long" : ""}` },
    siblings.map((one) => card(one, stored.indexOf(one), one === node)));
  const history = html("details", {
    ontoggle: () => put(history.lastChild, earlier.map((one) => [...one.messages, { role: one.role, content: one.text }].map(message))),
  }, html("summary", {}, counted(earlier.length, "earlier turn")), html("div", { class: "messages" }));
  put(byId("decision"),
    html("h3", {}, `What the ${node.role} was told at turn ${node.turn} (${counted(node.context_tokens, "token")} of context)`),
    earlier.length > 0 && history,
    html("div", { class: "seen" }, html("div", { class: "messages" }, node.messages.map(message)), picture("Before", node.notes.picture)),
    html("h3", {}, siblings.length > 1 ? `${siblings.length} replies from this state` : "Its reply"),
    row,
    html("p", { id: "token-facts", class: "quiet" }, "Darker tokens were less likely. Underlined ones were trained. Point at one for its log-prob."),
    !REPORT && [html("h3", {}, "Fork here"), forkForm(node)]);
  const own = row.querySelector(".chosen");
  row.scrollLeft = own.offsetLeft - (row.clientWidth - own.clientWidth) / 2;
}

const picture = (title, text) => isKnown(text) && html("div", { class: "picture" }, html("b", {}, title), html("pre", {}, text));

function message({ role, content, ...rest }) {
  const extras = Object.keys(rest).length > 0 && html("pre", { class: "quiet" }, asText(rest));
  return html("div", {}, html("b", {}, role), html("pre", {}, asText(content ?? "")), extras);
}

function card(node, position, isChosen) {
  const parts = (named) => Object.entries(named).map(([name, value]) => (name === "reward" ? "" : `${name} `) + number(value)).join(", ");
  const notes = Object.entries(node.notes).filter(([name, value]) => ![...PICTURES, "restart"].includes(name) && isKnown(value));
  const logprobs = node.tokens.map(([, logprob]) => logprob).filter(isKnown);
  const facts = {
    Part: node.part || null,
    Restart: node.notes.restart ? "in no mean return above it" : null,
    Credit: isKnown(node.credit) ? signed(node.credit) : null,
    "Mean return": isKnown(node.value) ? number(node.value) : null,
    Reward: node.rewards ? parts(node.rewards) || null : "unscored",
    "Log-prob": logprobs.length ? number(logprobs.reduce((sum, one) => sum + one)) : null,
    Trained: node.origin ? null : node.untrained ? `no: ${node.untrained}` : "yes",
    Ending: node.ending ?? (node.truncated ? "cut off" : null),
    Error: node.error,
    Counts: !isKnown(node.error) ? null : hasFailed(node) ? "as a failure of the model" : "not at all: it is left out",
    Metrics: parts(node.metrics) || null,
    Id: node.origin ? null : node.id,
  };
  const prefill = prefillOf(node);
  return html("div", {
    class: `card${isChosen ? " chosen" : ""}`, style: `box-shadow: inset 0 6px ${shade(creditOf(node))}`,
  },
  html("a", { href: link({ decision: node.id }) }, node.origin ?? `Reply ${position + 1}`),
  !isKnown(prefill) && html("pre", {}, node.text),
  node.tokens.length > 0 && html("pre", {}, prefill, node.tokens.map(token)),
  html("dl", {}, Object.entries(facts).filter(([, value]) => isKnown(value)).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])),
  picture(node.ending === "playout" ? "After the playout" : "After", node.notes.picture_after ?? node.children[0]?.notes.picture),
  notes.length > 0 && html("details", { open: tree.is_online ? "" : null }, html("summary", {}, "Notes"),
    html("dl", {}, notes.map(([name, value]) => [html("dt", {}, name), html("dd", {}, html("pre", {}, noteText(value)))]))));
}

function noteText(value) {
  return Array.isArray(value) && value.every((one) => typeof one === "number") ? value.map(number).join(", ") : asText(value);
}

function token([text, logprob, isTrained]) {
  const chance = isKnown(logprob) ? `log-prob ${number(logprob)} (${number(100 * Math.exp(logprob))}%)` : "not drawn";
  const facts = `${JSON.stringify(text)}: ${chance}, ${isTrained ? "trained" : "not trained"}`;
  const style = `background: hsl(48 95% ${97 - 36 * Math.min(1, -(logprob ?? 0) / 5)}%)`;
  return html("span", { class: `token${isTrained ? " trained" : ""}`, style, title: facts, onpointerenter: () => put(byId("token-facts"), facts) }, text);
}

function forkForm(node) {
  const run = runs[tree.run];
  if (run.no_forks) return html("p", { class: "quiet" }, run.no_forks);
  if (node.origin) return html("p", { class: "quiet" }, "This is a fork, and is not stored. Choose a stored decision to fork again.");
  const steps = [...run.checkpoints].reverse().concat(0);
  const nameOf = (step) => (step ? `checkpoint ${step}` : "the starting model");
  const checkpoint = html("select", { name: "checkpoint" }, steps.map((step) =>
    html("option", { value: step, selected: step === forkDraft.checkpoint ? "" : null }, nameOf(step))));
  const count = html("input", { name: "count", type: "number", min: 1, max: 16, required: "", value: forkDraft.count });
  const reply = html("textarea", { name: "reply", rows: 2, "aria-label": "A reply of your own", placeholder: "Type a reply, or leave this empty to sample one" });
  const [button, said] = [html("button", { class: "main" }, "Fork"), html("span", { role: "status", class: "quiet" })];
  const submit = async (event) => {
    event.preventDefault();
    Object.assign(forkDraft, { checkpoint: Number(checkpoint.value), count: Number(count.value) });
    const own = tree;
    button.disabled = true;
    put(said, "Playing… A checkpoint takes a while to load the first time.");
    try {
      const order = { ...forkDraft, step: own.step, decision: node.id, reply: reply.value || null, seed: own.tries++ };
      const decisions = await ask(`/${own.run}/fork`, order);
      if (own !== tree) return;
      const added = graft(decisions, node, `Fork ${++own.forks}: ${order.reply ? "typed, then " : ""}${nameOf(order.checkpoint)}`);
      location.hash = link({ decision: added[0].id, end: added.find((one) => !one.children.length).id });
    } catch (error) {
      put(said, html("span", { class: "error" }, error.message));
      button.disabled = false;
    }
  };
  return html("form", { id: "fork", onsubmit: submit }, reply,
    html("label", {}, "Play on with ", checkpoint), html("label", {}, count, " times"), button, said,
    ...(run.replays_function ? [html("p", { class: "quiet" }, "A fork runs your agent again from its start, so its tools run again.")] : []));
}
