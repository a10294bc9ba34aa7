// The chosen episode as a conversation, with each tool call beside its result.

const MOST_TOLD = 4;

function drawTranscript(path, chosen, wasPicked) {
  const before = byId("transcript").querySelector(".turns"), scrolled = before?.dataset.tree === tree.key ? before.scrollTop : 0;
  let offered = null;
  const turns = path.map((node) => {
    const tools = node.notes.tools && asText(node.notes.tools) !== offered && toolList(node.notes.tools);
    offered = tools ? asText(node.notes.tools) : offered;
    return html("div", { class: `turn${node === chosen ? " chosen" : ""}` }, tools || null, toldOf(node), entry(node.said, replyHead(node), replyFacts(node)));
  });
  const box = html("div", { class: "turns panel", "data-tree": tree.key }, turns);
  put(byId("transcript"), html("h3", {}, `Transcript, ${counted(path.length, "turn")}`), box);
  const own = turns[path.indexOf(chosen)];
  box.scrollTop = scrolled;
  const isSeen = own.offsetTop + own.offsetHeight > scrolled && own.offsetTop < scrolled + box.clientHeight - 60;
  if (wasPicked && !isSeen) box.scrollTop = own.offsetTop - 8;
}

// An agent that rewrites its history sends all of it again, of which only the end is news.
function toldOf({ told, turn }) {
  const entries = (own) => own.map((one) => entry(one, one.role));
  if (turn === 1 || told.length <= MOST_TOLD) return entries(told);
  const earlier = html("details", { ontoggle: () => put(earlier.lastChild, entries(told.slice(0, -1))) },
    html("summary", {}, `${counted(told.length - 1, "earlier message")} in this prompt`), html("div"));
  return [earlier, entries(told.slice(-1))];
}

function toolList(tools) {
  const names = tools.map((tool) => (tool.function ?? tool).name);
  return html("details", {}, html("summary", {}, `Tools on offer: ${names.join(", ")}`), folded(JSON.stringify(tools, null, 1), { lines: 30 }));
}

function replyHead(node) {
  const onclick = () => byId("decision").scrollIntoView({ block: "nearest" });
  return [
    html("a", { onclick, href: link({ decision: node.id }), "data-key": `turn ${node.id}`, title: "Compare this reply with its siblings" }, swatch(shade(node.credit)), node.role),
    html("small", {}, `turn ${node.turn}`)];
}

const replyFacts = (node) => [earned(node) && `reward ${signed(earned(node))}`, node.truncated && "cut off", node.origin && "fork"].filter(Boolean);

// Only a reply has `facts`.
function entry({ role, thinking, text, calls, results }, head, facts) {
  return html("div", { class: facts ? "entry reply" : "entry" }, html("div", { class: "who" }, head, facts?.length > 0 && html("small", {}, facts.join(", "))), html("div", {},
    thinking ? folded(thinking, { lines: 4, kind: "thinking" }) : null,
    text ? folded(text, { lines: role === "system" ? 4 : 12 }) : null,
    !(thinking || text || calls.length) && html("span", { class: "quiet" }, "(nothing)"),
    callRows(calls, results)));
}

// An environment may answer several calls with one message, which then stands beside them all.
function callRows(calls, results) {
  const row = (own, answers) => html("div", { class: "call" }, html("div", {}, own.map(callText)), html("div", { class: "result" },
    answers.some(isKnown) ? answers.filter(isKnown).map((text) => folded(text || "(empty)")) : html("span", { class: "quiet" }, "No result was recorded.")));
  if (results.length < calls.length) return row(calls, results);
  return [calls.map((call, n) => row([call], [results[n]])), results.slice(calls.length).map((text) => row([], [text]))];
}

function callText({ name, arguments: given }) {
  const values = Object.entries(given), inline = values.map(([key, value]) => `${key}=${JSON.stringify(value)}`).join(", ");
  if (inline.length < 100 && !inline.includes("\\n")) return html("pre", {}, html("b", {}, name), `(${inline})`);
  return [html("pre", {}, html("b", {}, name)), values.map(([key, value]) => [html("small", { class: "quiet" }, key), folded(asText(value))])];
}
