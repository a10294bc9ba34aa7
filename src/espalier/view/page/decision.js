// One decision: its reply beside its siblings', token by token.

const SHOWN_ELSEWHERE = ["picture", "picture_after", "restart", "tools", "request", "actions", "task", ...OF_EPISODES];
const BY_ACTION = { probs: "Policy", behaviour: "Drawn with", target: "Target" };

function drawDecision(node) {
  const siblings = siblingsOf(node);
  const stored = siblings.filter((one) => !one.origin), tokens = siblings.flatMap((one) => one.tokens);
  const row = html("div", { class: `siblings scroll${siblings.some((one) => one.text.length > 40) ? " long" : ""}` },
    siblings.map((one) => card(one, stored.indexOf(one), one === node)));
  const replies = siblings.length > 1 ? `${siblings.length} replies from the same state` : "the reply";
  put(byId("decision"),
    html("h3", {}, `Turn ${node.turn}: ${replies}`, node.context_tokens > 0 && `, after ${counted(node.context_tokens, "token")} of context`),
    html("div", { class: "seen" }, picture("Before", node.notes.picture), row),
    tokens.length > 0 && html("p", { id: "token-facts", class: "quiet" }, "Underlined tokens were trained.",
      tokens.some(([, logprob]) => isKnown(logprob)) && " Darker ones were less likely. Point at one for its log-prob."),
    sameState(node),
    !REPORT && (whyNoFork(node) ? html("p", { class: "quiet" }, whyNoFork(node)) : [html("h3", {}, "Fork here"), forkForm(node)]));
  const own = row.querySelector(".chosen");
  row.scrollLeft = own.offsetLeft - (row.clientWidth - own.clientWidth) / 2;
}

// Episodes may meet one state by different ways, and `credit.name=state` compares their replies there.
function sameState(node) {
  const met = [...tree.byId.values()].filter((one) => node.state && one.state === node.state && !one.origin);
  if (node.origin || met.every((one) => one.parent === node.parent)) return null;
  const mean = (values) => (values.length ? total(values) / values.length : null);
  const rows = [...new Set(met.map((one) => one.text))].map((text) => met.filter((one) => one.text === text))
    .map((own) => ({ own, credit: mean(own.map((one) => one.credit).filter(isKnown)) })).sort((a, b) => b.credit - a.credit);
  return [html("h3", {}, `The tree meets this state ${met.length} times`), html("div", { id: "same-state", class: "scroll" }, html("table", {},
    html("tr", {}, ["Reply", "Times", "Mean credit"].map((title) => html("th", {}, title))),
    rows.map(({ own, credit }) => html("tr", {}, [
      html("a", { href: link({ decision: (own.includes(node) ? node : own[0]).id }) }, labelOf(own[0])),
      String(own.length), [swatch(shade(credit)), signed(credit)]].map((cell) => html("td", {}, cell))))))];
}

const namedNumbers = (named) => Object.entries(named).map(([name, value]) => (name === "reward" ? "" : `${name} `) + number(value)).join(", ");
const picture = (title, text) => isKnown(text) && html("div", { class: "picture" }, html("b", {}, title), html("pre", {}, text));
const definitions = (pairs) => html("dl", {}, pairs.filter(([, value]) => isKnown(value)).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));

// What stands before the tokens in a reply's text, or null if they do not spell it.
function prefillOf(node) {
  const whole = node.tokens.map(([text]) => text), text = node.text.replace(/\uFFFD+$/, "").trim();  // a cut may split a character
  if (whole.join("").includes(text)) return "";
  const spelt = [whole, whole.slice(0, -1)].map((pieces) => pieces.join("")).find((one) => one.trim() && text.endsWith(one.trim()));
  if (!spelt) return null;
  const before = text.slice(0, -spelt.trim().length);
  return spelt.startsWith(" ") ? before.trimEnd() : before;
}

function card(node, position, isChosen) {
  const { actions } = node.notes, isByAction = ([, value]) => Array.isArray(value) && value.length === actions?.length;
  const notes = Object.entries(node.notes).filter(([name]) => !SHOWN_ELSEWHERE.includes(name));
  const others = [...Object.entries(node.metrics), ...notes.filter((note) => !isByAction(note))];
  const logprobs = node.tokens.map(([, logprob]) => logprob).filter(isKnown), prefill = prefillOf(node);
  const facts = {
    Restart: node.notes.restart ? "in no mean return above it" : null,
    Credit: isKnown(node.credit) ? signed(node.credit) : null,
    "Mean return": isKnown(node.value) && hasRewards(pathTo(lastOf(node))) ? number(node.value) : null,
    Reward: node.rewards ? namedNumbers(node.rewards) || null : "unscored",
    "Log-prob": logprobs.length ? number(total(logprobs)) : null,
    Trained: node.origin ? null : node.trained + (tree.rollback && node.trained === "yes" ? ", and then rolled back" : ""),
    Ending: [node.ending, node.truncated && "cut off at the token limit"].filter(Boolean).join(", ") || null,
    Error: node.error,
    Id: node.origin ? null : node.id,
  };
  return html("div", { class: `card${isChosen ? " chosen" : ""}`, style: `box-shadow: inset 0 6px ${shade(node.credit)}` },
    html("a", { href: link({ decision: node.id }), "data-key": `card ${node.id}` }, node.origin ?? `Reply ${position + 1}`),
    !isKnown(prefill) && html("pre", {}, node.text),
    node.tokens.length > 0 && html("pre", {}, prefill, node.tokens.map(token)),
    definitions(Object.entries(facts)),
    actions ? actionTable(actions, notes.filter(isByAction)) : null,
    picture(isPlayout(node) ? "After the playout" : "After", node.notes.picture_after ?? node.children[0]?.notes.picture),
    others.length > 0 && html("details", { open: actions ? "" : null }, html("summary", {}, "Metrics and notes"),
      definitions(others.map(([name, value]) => [name, folded(typeof value === "number" ? number(value) : asText(value))]))));
}

function actionTable(actions, columns) {
  return html("table", {},
    html("tr", {}, ["Action", ...columns.map(([name]) => BY_ACTION[name] ?? name)].map((title) => html("th", {}, title))),
    actions.map((action, n) => html("tr", {}, [action, ...columns.map(([, values]) => number(values[n]))].map((text) => html("td", {}, text)))));
}

function token([text, logprob, isTrained]) {
  const chance = isKnown(logprob) ? `log-prob ${number(logprob)} (${number(100 * Math.exp(logprob))}%)` : "not drawn";
  const facts = `${JSON.stringify(text)}: ${chance}, ${isTrained ? "trained" : "not trained"}`;
  const style = `background: hsl(48 95% ${97 - 36 * Math.min(1, -(logprob ?? 0) / 5)}%)`;
  return html("span", { class: `token${isTrained ? " trained" : ""}`, style, title: facts, onpointerenter: () => put(byId("token-facts"), facts) }, text);
}
