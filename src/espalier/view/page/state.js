// An online learner's state: its curves, and its newest decisions with their feedback.

const CURVES = { right: "Right, where feedback says", reward: "Reward", explored: "Exploratory", heard: "With feedback" };
const [PAGE, LINE, POLL_MILLISECONDS] = [50, "#1f6f9f", 2000];
const drawn = new Map();  // by id, a row's element and what it was made from
const before = {};
let [count, asked, timer] = [PAGE, 0, null];

const whole = (value) => value.toLocaleString("en");
const percent = (share) => (!isKnown(share) ? "" : share > 0 && share < 0.001 ? "< 0.1%" : `${Number((100 * share).toFixed(1))}%`);
const moment = (seconds) => (isKnown(seconds) ? new Date(1000 * seconds).toLocaleString("sv") : "");  // as 2026-01-31 09:30:00

function stateChart(name, points, last) {
  const isShare = name !== "reward", values = points.map((point) => point.value);
  const levels = isShare ? [0, 0.25, 0.5, 0.75, 1] : ticks(Math.min(...values), Math.max(...values));
  const labels = isShare ? levels.map(percent) : tickLabels(levels);
  const x = (step) => BOX.left + ((BOX.right - 10 - BOX.left) * step) / last;
  const y = (value) => BOX.bottom - ((BOX.bottom - BOX.top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const along = (some, key) => some.map((point) => `${x(point.step)},${y(point[key])}`).join(" ");
  const readout = html("div", { class: "readout", hidden: "" });
  const read = (event) => {
    const frame = picture.getBoundingClientRect(), across = ((event.clientX - frame.left) * BOX.width) / frame.width;
    const point = nearest(points, ((across - x(0)) / (x(last) - x(0))) * last);
    put(readout, html("div", {}, `Decisions ${whole(point.first)} to ${whole(point.step)}`),
      html("b", {}, (isShare ? percent : number)(point.value)), `${isShare ? " of" : ", the mean of"} ${whole(point.count)}`);
    readout.classList.toggle("left", across > BOX.width / 2);
    readout.hidden = false;
  };
  const picture = svg("svg", { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", "aria-label": CURVES[name], onpointermove: read, onpointerleave: () => (readout.hidden = true) },
    levels.map((level, n) => [
      svg("line", { x1: x(0), x2: x(last), y1: y(level), y2: y(level), stroke: "#e8ece9" }),
      svg("text", { x: BOX.left - 6, y: y(level) + 4, "text-anchor": "end" }, labels[n])]),
    ticks(0, last).filter((step) => Number.isInteger(step) && step <= last).map((step) =>
      svg("text", { x: x(step), y: BOX.height - 4, "text-anchor": step ? "middle" : "start" }, step ? whole(step) : "decision")),
    name === "right" && svg("polygon", { points: `${along(points, "low")} ${along(points.toReversed(), "high")}`, fill: LINE, opacity: 0.13 }),
    svg("polyline", { points: along(points, "value"), fill: "none", stroke: LINE, "stroke-width": 1.8, "stroke-linejoin": "round" }),
    points.map((point) => svg("circle", { cx: x(point.step), cy: y(point.value), r: 2.2, fill: LINE })));
  const mean = total(points.map((point) => point.value * point.count)) / total(points.map((point) => point.count));
  const overall = html("small", { class: "quiet" }, `${(isShare ? percent : number)(mean)} in all`);
  return html("figure", {}, html("figcaption", {}, html("span", {}, CURVES[name]), overall), picture, readout);
}

function told({ correct, good, reward }) {
  const parts = [correct && `correct: ${correct.join(" or ")}`, isKnown(good) && `good: ${good}`, isKnown(reward) && `reward: ${number(reward)}`];
  return parts.filter(Boolean).join(", ");
}

function verdict({ action, right, feedback }) {
  const latest = feedback.at(-1);
  if (!latest) return html("span", { class: "quiet" }, "No feedback");
  const more = told({ ...latest, good: null, correct: right ? null : latest.correct });
  return html("span", {},
    isKnown(right) && html("b", { class: right ? "right" : "error" }, right ? "✓ Right" : "✗ Wrong"),
    more && `${isKnown(right) ? ", " : ""}${more}`,
    ["failed", "not finite", null].includes(latest.fate) && html("span", { class: `mark ${latest.fate ? "error" : ""}` }, `lesson ${latest.fate ?? "waiting"}`));
}

function decisionRow(row) {
  const facts = [`Id ${row.id}`, isKnown(row.person) && `person ${row.person}`, row.allowed && `allowed: ${row.allowed.join(", ")}`, !row.explore && "exploration off"];
  const taken = isKnown(row.action)
    ? [html("b", {}, row.action), " ", isKnown(row.probability) && html("span", { class: "quiet chance" }, `chance ${percent(row.probability)}`)]
    : html("span", { class: "quiet" }, "Labelled example");
  const bar = (share) => html("td", { style: `background: linear-gradient(to right, #cfe2ee ${100 * share}%, transparent 0)` }, percent(share));
  return html("details", { class: "row" },
    html("summary", {},
      html("time", { class: "quiet" }, moment(row.time)),
      html("span", { class: "context" }, row.context.slice(0, 300)),
      html("span", {}, taken, row.explored && html("span", { class: "mark exploratory" }, "exploratory")),
      verdict(row)),
    html("div", { class: "inside" },
      html("div", {},
        html("pre", { class: "panel" }, row.context),
        html("p", { class: "quiet" }, facts.filter(Boolean).join("; ")),
        row.feedback.map((part) => html("p", {},
          html("span", { class: "quiet" }, `Feedback ${moment(part.time)} `), told(part), part.outcome && `, outcome: ${part.outcome}`,
          html("span", { class: "mark" }, part.fate ?? "waiting")))),
      html("div", {},
        html("table", {},
          html("tr", {}, ["Action", "Belief", "Chance"].map((title) => html("th", {}, title))),
          row.actions.map(({ name, belief, chance }) =>
            html("tr", { class: name === row.action ? "taken" : null }, html("td", {}, name), bar(belief), bar(chance)))),
        row.other_actions > 0 && html("p", { class: "quiet" }, `and ${counted(row.other_actions, "less likely action")}`))));
}

// Rows that did not change stay in place, so that what is open, selected or in view stays so.
function drawRows(rows) {
  const list = byId("rows"), ids = new Set(rows.map((row) => row.id));
  for (const [id, { node }] of drawn) if (!ids.has(id)) drawn.delete(id), node.remove();
  rows.forEach((row, n) => {
    const old = drawn.get(row.id), source = JSON.stringify(row);
    if (old?.source === source) return;
    const node = Object.assign(decisionRow(row), { open: old?.node.open ?? false });
    old?.node.remove();
    list.insertBefore(node, list.children[n] ?? null);
    drawn.set(row.id, { node, source });
  });
}

function ifChanged(name, value, draw) {
  if (before[name] !== (before[name] = JSON.stringify(value))) draw();
}

function drawState({ name, rule, actions, counts, stride, curves, rows, has_more, most_listed }) {
  const fates = Object.entries({ ...counts.fates, waiting: counts.waiting }).filter(([, many]) => many).map(([fate, many]) => `${whole(many)} ${fate}`);
  document.title = `${name} · Espalier`;
  put(byId("status"), html("b", {}, name), rule && `, with the rule ${rule}`,
    `. Rows: ${whole(counts.decisions)}. With feedback: ${whole(counts.feedback)}`, fates.length ? ` (${fates.join(", ")}).` : ".");
  ifChanged("curves", curves, () => put(byId("charts"), Object.keys(CURVES).filter((key) => curves[key].length).map((key) =>
    stateChart(key, curves[key], curves.heard.at(-1).step))));
  put(byId("sampled"), `The curves are drawn from one decision in ${stride}.`);
  byId("sampled").hidden = stride === 1;
  ifChanged("actions", actions, () => put(byId("action"), html("option", { value: "" }, "All actions"), actions.map((one) => html("option", { value: one }, one))));
  drawRows(rows);
  ifChanged("more", [rows.length, has_more, !counts.decisions], () => put(byId("more"),
    rows.length ? `${whole(rows.length)} shown, newest first. ` : counts.decisions ? "Nothing matches." : "No decision has been made yet.",
    has_more && (count < most_listed ? html("button", { onclick: () => refresh(Math.min(2 * count, most_listed)) }, "More") : "Search to find older ones.")));
}

async function refresh(wanted = count) {
  const [own, start] = [++asked, performance.now()];
  let fault = null;
  clearTimeout(timer);
  count = wanted;
  try {
    const state = document.hidden ? null : await ask("/state", { ...Object.fromEntries(new FormData(byId("sieve"))), count });
    if (state && own === asked) drawState(state);
  } catch (error) {
    fault = `The state cannot be read: ${error.message}`;
  }
  if (own !== asked) return;
  put(byId("notice"), fault);
  byId("notice").hidden = !fault;
  // A large log is read less often, so that looking does not slow the learner.
  timer = setTimeout(refresh, Math.max(POLL_MILLISECONDS, 10 * (performance.now() - start)));
}

byId("sieve").oninput = () => {
  asked++;
  clearTimeout(timer);
  timer = setTimeout(refresh, 200, PAGE);
};
byId("sieve").onsubmit = (event) => event.preventDefault();
refresh();
