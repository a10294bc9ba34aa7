// The runs: their colours, their scores stage by stage, and what their guards did.

const COLOURS = ["#1f6f9f", "#d2691e", "#2c8a57", "#9b4dca", "#c2344d", "#8a6d1b", "#0f9aa3", "#6b7280"];
const GOLDEN_ANGLE = 137.5;
const EVENTS = { rollback: "rolled back", stop: "stopped", settings: "settings changed" };
const unticked = new Set();  // the numbers of runs

const presentRuns = () => runs.filter((run) => run.stamp);
const tickedRuns = () => presentRuns().filter((run) => !unticked.has(runs.indexOf(run)));
const stageAt = (run, step) => run.stages.findLast((stage) => stage.offset < step) ?? run.stages[0];

// Past the palette, runs that are named alike but for a last number, as seeds are, get shades of one hue.
function colourRuns() {
  const familyOf = (run) => run.name.replace(/\d+$/, "");
  const families = [...new Set(runs.map(familyOf))];
  runs.forEach((run, n) => {
    const family = runs.filter((other) => familyOf(other) === familyOf(run)), place = family.indexOf(run);
    const isShaded = family.length <= 5, turns = isShaded ? families.indexOf(familyOf(run)) : n;
    const light = 58 + 9 * (isShaded ? place - (family.length - 1) / 2 : (n % 3) - 1);
    run.colour = runs.length <= COLOURS.length ? COLOURS[n] : `oklch(${light}% ${turns % 16 < 8 ? 0.17 : 0.09} ${250 + GOLDEN_ANGLE * turns})`;
  });
}

function scoreText(score) {
  if (!isKnown(score?.score)) return "";
  const isLoss = score.measure === "loss", isShare = score.measure === "success" || score.measure === "accuracy";
  const form = (value) => (isShare ? `${(100 * value).toFixed(1)}%` : number(isLoss ? -value : value));
  const bounds = isKnown(score.low) ? `${(isLoss ? [score.high, score.low] : [score.low, score.high]).map(form).join(" to ")}, ` : "";
  return [html("b", {}, `${isLoss ? "loss " : ""}${form(score.score)} `), html("small", { class: "quiet" }, `(${bounds}n = ${score.n})`)];
}

function statusText({ status, stages }) {
  const { name, offset, steps } = stages.at(-1);
  return `${status}, ${counted(offset + steps, "step")}${name && status !== "finished" ? `, in stage ${name}` : ""}`;
}

function tick(chosen, isOn) {
  for (const run of chosen) unticked[isOn ? "delete" : "add"](runs.indexOf(run));
  drawOverview();
}

function highlight(run) {
  for (const line of document.querySelectorAll("[data-run]")) line.classList.toggle("faint", Boolean(run) && runs[line.dataset.run] !== run);
}

function drawScores() {
  const present = presentRuns(), stages = present.flatMap((run) => run.stages);
  const baselines = [...new Set(stages.flatMap((stage) => Object.keys(stage.scores.baselines ?? {})))];
  const columns = [
    ...baselines.map((name) => [`Baseline: ${name}`, (scores) => scores.baselines?.[name]]),
    ["Before", (scores) => scores.before, ({ start }) => start && `with step ${start[1]} of ${start[0]}`],
    ["After", (scores) => scores.after],
    ["Best checkpoint", (scores) => scores.best, ({ name, scores }) => `step ${scores.best.step}${name && ` of ${name}`}`],
  ].filter(([, pick]) => stages.some((stage) => pick(stage.scores)));
  const box = (chosen, key) => present.length > 1 && html("input", {
    type: "checkbox", "data-key": `tick ${key}`, checked: chosen.every((run) => tickedRuns().includes(run)) ? "" : null,
    onchange: (event) => tick(chosen, event.target.checked),
  });
  const row = (title, status, cells, attributes = {}) => html("tr", attributes, [title, status, ...columns.map(cells)].map((cell, n) =>
    html("td", { "data-title": columns[n - 2]?.[0] }, cell ? html("span", {}, cell) : null)));
  const scored = (stage) => ([, pick, about]) => pick(stage.scores) && [scoreText(pick(stage.scores)), html("small", { class: "about" }, about?.(stage))];
  const parts = ({ scores }) => Object.keys((scores.after ?? scores.best ?? scores.before)?.parts ?? {}).map((part) =>
    row(`Part ${part}`, "", ([, pick]) => scoreText(pick(scores)?.parts?.[part]), { class: "inner" }));
  const span = (stage) => (stage.steps ? `steps ${stage.offset + 1} to ${stage.offset + stage.steps}` : "no step yet");
  put(byId("scores"), html("table", {},
    html("tr", {}, html("th", {}, html("label", {}, box(present, "all"), "Run")), ["Status", ...columns.map(([title]) => title)].map((title) => html("th", {}, title))),
    present.map((run) => [
      row(html("label", {}, box([run], runs.indexOf(run)), swatch(run.colour), run.name), statusText(run), run.stages[0].name ? () => "" : scored(run.stages[0]),
        { onpointerenter: () => highlight(tickedRuns().includes(run) && run), onpointerleave: () => highlight(null) }),
      run.stages.map((stage) => [stage.name ? row(`Stage ${stage.name}`, span(stage), scored(stage), { class: "inner stage" }) : null, parts(stage)]),
      run.waiting.map((name) => row(`Stage ${name}`, "not begun", () => "", { class: "inner stage" }))])));
  byId("intervals").hidden = !columns.length;
}

function drawEvents() {
  const items = tickedRuns().flatMap((run) => run.stages.flatMap((stage) => stage.events.map((event) => {
    const undone = stage.rollbacks.find((one) => one.number === event.rollback);
    const where = `${presentRuns().length > 1 ? `${run.name}, step` : "Step"} ${stepText(stage, event.step)}`;
    const href = `#tab=episodes&run=${runs.indexOf(run)}&rollback=${event.rollback}`;
    return html("li", {}, swatch(run.colour), html("b", {}, `${where}, ${EVENTS[event.kind] ?? "warning"}: `), event.message,
      undone && event.kind !== "rollback" && " This step was rolled back later.",
      event.kind === "rollback" && undone?.traced.length > 0 && [" ", html("a", { href }, "Read the episodes that it undid")]);
  })));
  put(byId("events"), items);
  byId("events").hidden = !items.length;
}

const stepText = (stage, step) => `${stage.offset + step}${stage.name && ` (step ${step} of ${stage.name})`}`;
