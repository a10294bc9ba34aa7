// One problem's tree, and the episode and the decision that are chosen in it.

const NO_CREDIT = "#eceeed";
let tree = null;

const treeKey = ({ run, rollback, step, group }) => `${run}/trees/${step}/${group}?rollback=${rollback ?? 0}`;

async function openTree() {
  const { run, rollback, step, group, end, decision } = place(), key = treeKey(place());
  if (!step) return closeTree(html("p", { class: "quiet" }, "Choose an episode to read it, and to see the other tries at its problem."));
  const isNew = tree?.key !== key;
  if (isNew) {
    try {
      const stored = REPORT ? REPORT.trees[key.replace(/^\d+\/trees\//, "")] : await ask(`/${key}`);
      if (treeKey(place()) !== key) return;
      if (!stored) throw new Error("This report does not hold that episode.");
      tree = { key, run, rollback, step: Number(step), group, byId: new Map(), roots: [], stamp: stored.stamp };
      graft(stored.decisions);
      for (const fork of forksOf(tree)) graft(fork.decisions, tree.byId.get(fork.beside), fork.origin);
    } catch (error) {
      return treeKey(place()) !== key || closeTree(html("p", { class: "error" }, error.message));
    }
  }
  const isLost = [end, decision].some((id) => isKnown(id) && !tree.byId.has(id));
  const named = lastOf(tree.byId.get(end) ?? tree.roots[0]);
  const chosen = tree.byId.get(decision) ?? mostDecisive(pathTo(named));
  const path = pathTo(pathTo(named).includes(chosen) ? named : lastOf(chosen));
  keepingFocus(() => {
    drawHead(isLost);
    drawTree(chosen, new Set(path));
    drawOutcome(path);
    drawTranscript(path, chosen, isKnown(decision));
    drawDecision(chosen);
  });
  if (isNew && byId("reader").offsetTop > byId("finder").offsetTop) byId("reader").scrollIntoView();
}

function closeTree(message) {
  tree = null;
  put(byId("tree-head"), message);
  for (const id of ["outcome", "transcript", "decision"]) put(byId(id));
  byId("tree").hidden = true;
}

// A fork goes next to the decision that it is another try at.
function graft(decisions, beside, origin) {
  for (const node of decisions.map((one) => ({ ...one, children: [], origin }))) {
    tree.byId.set(node.id, node);
    const siblings = siblingsOf(node);
    const isBeside = siblings.includes(beside);
    siblings.splice(isBeside ? siblings.indexOf(beside) + 1 : siblings.length, 0, node);
    if (isBeside) beside = node;
  }
  tree.mostCredit = [...tree.byId.values()].reduce((most, node) => Math.max(most, Math.abs(node.credit)), 1e-9);
}

const siblingsOf = (node) => tree.byId.get(node.parent)?.children ?? tree.roots;
const earned = (node) => node.rewards && total(Object.values(node.rewards));
const hasFailed = (node) => isKnown(node.error) && isKnown(node.rewards);
const lastOf = (node) => (node.children.length ? lastOf(goesOn(node.children)) : node);
const mostDecisive = (path) => path.reduce((best, node) => (Math.abs(node.credit) > Math.abs(best.credit) + 1e-9 ? node : best));

function pathTo(node) {
  const path = [];
  for (; node; node = tree.byId.get(node.parent)) path.push(node);
  return path.reverse();
}

function returnOf(path) {
  const parts = path.map(earned);
  return parts.every(isKnown) ? total(parts) : null;
}

function shade(credit) {
  if (!isKnown(credit)) return NO_CREDIT;
  const strength = Math.sqrt(Math.abs(credit) / tree.mostCredit);
  return `hsl(${credit > 0 ? "205 75%" : "24 92%"} ${100 - 33 * strength}%)`;
}

function drawHead(isLost) {
  const stage = stageAt(runs[tree.run], tree.step), part = tree.roots[0].part;
  const keys = [[-tree.mostCredit, "negative"], [0, "zero"], [tree.mostCredit, "positive"], [null, "none"]];
  put(byId("tree-head"),
    html("h2", {}, `Step ${stepText(stage, tree.step - stage.offset)}, group ${tree.group}`, part ? `, part ${part}` : null,
      tree.rollback ? html("span", { class: "error" }, `, undone by rollback ${tree.rollback}`) : null),
    tree.byId.size > 1 && html("span", { class: "legend quiet" }, html("span", {}, "Credit (advantage):"),
      keys.map(([credit, name]) => html("span", {}, swatch(shade(credit)), name)),
      [...tree.byId.values()].some(isPlayout) && html("span", {}, "Dotted: played out by a script, with what that earned")),
    isLost && html("p", { class: "error" }, "The address names a decision that this tree does not hold. A fork lasts only until the page is reloaded."));
}

function labelOf(node, withRole) {
  const calls = node.said.calls.length > 1 ? `${node.said.calls.length} calls: ` : "";
  return `${withRole ? `${node.role}: ` : ""}${calls}${node.label || node.ending || "…"}`;
}

function drawTree(chosen, path) {
  const nodes = [...tree.byId.values()];
  byId("tree").hidden = nodes.length < 2;
  const withRole = new Set(nodes.map((node) => node.role)).size > 1;
  const suffixOf = (node) => (isPlayout(node) ? ` ${isKnown(earned(node)) ? signed(Number(earned(node).toFixed(2))) : "unscored"}` : "");
  const depth = nodes.reduce((most, node) => Math.max(most, node.turn), 1);
  const longest = nodes.reduce((most, node) => Math.max(most, (labelOf(node, withRole) + suffixOf(node)).length), 4);
  const letters = Math.min(longest, Math.max(nodes.some((node) => node.said.calls.length) ? 38 : 16, Math.floor(84 / depth)));
  const width = letters * NODE.letter + 12;
  const fitted = (text, suffix) => (text.length + suffix.length > letters ? `${text.slice(0, letters - suffix.length - 1)}…` : text) + suffix;
  const { rows, columns } = layOut(tree.roots, width);
  const edges = nodes.map((node) => edge(node, tree.byId.get(node.parent), width, path.has(node)));
  put(byId("tree"), svg("svg", { width: columns * (width + NODE.gap) + 190, height: rows * NODE.row + 2 * NODE.margin },
    edges.filter((one) => !one.classList.length), edges.filter((one) => one.classList.length),
    nodes.sort((a, b) => a.y - b.y || a.x - b.x).map((node) => drawNode(node, width, fitted(labelOf(node, withRole), suffixOf(node)), node === chosen))));
  bringIntoView(byId("tree"), chosen.x, chosen.y, width);
}

function resultOf(last) {
  const path = pathTo(last), sum = returnOf(path);
  const figure = `${hasFailed(last) ? "✗ " : last.success ? "✓ " : ""}${isKnown(sum) ? number(sum) : "unscored"}`;
  return [hasRewards(path) && figure, ...endingWords(last.ending, path.some((node) => node.truncated))].filter(Boolean).join(", ");
}

function drawNode(node, width, label, isChosen) {
  const choose = () => (location.hash = link({ decision: node.id }));
  const press = (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), choose());
  return svg("g", {
    class: ["node", isChosen && "chosen", node.origin && "forked", isPlayout(node) && "playout"].filter(Boolean).join(" "),
    transform: `translate(${node.x},${node.y})`, tabindex: 0, role: "button", "data-key": `node ${node.id}`, onclick: choose, onkeydown: press,
  },
  svg("title", {}, `${node.label}\nCredit: ${signed(node.credit)}`),
  svg("rect", { width, height: NODE.height, rx: 5, fill: shade(node.credit) }),
  svg("text", { x: 6, y: 14 }, label),
  !node.children.length && !isPlayout(node) && svg("text", { x: width + 8, y: 14, "font-weight": 700 }, resultOf(node)));
}
