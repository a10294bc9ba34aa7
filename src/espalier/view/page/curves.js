// Which metrics get a chart, and the lines of each: one for each stage of a run, and one for each rollback.

const TITLES = {
  reward: "Reward",
  success: "Share solved",
  "eval/score": "Validation score",
  "eval/loss": "Held-out loss",
  loss: "Training loss",
  accuracy: "Accuracy",
  regret: "Regret",
  kl_to_teacher: "KL to the teacher",
  entropy: "Entropy",
  group_std: "Spread of a group's rewards",
  grad_norm: "Gradient norm",
  kl_to_previous: "KL to the previous step",
};
const BOX = { width: 420, height: 190, left: 48, right: 410, top: 12, bottom: 168 };
const curveChoices = new Map();  // by metric, whether it was added or removed

function titleOf(name) {
  const [, part, own] = name.match(/^parts\/([^/]+)\/(.+)$/) ?? [];
  return TITLES[name] ?? (own in TITLES ? `${TITLES[own]} of ${part}` : name);
}

// Unless the reader chose otherwise: the usual ones, those of a mix's parts, and any that a guard named.
function isCharted(name, stages) {
  if (curveChoices.has(name)) return curveChoices.get(name);
  if (name === "loss") return stages.some((stage) => stage.metrics.loss && !stage.metrics.reward);
  if (name === "success") return stages.some(({ metrics }) => metrics.success && String(metrics.success) !== String(metrics.reward));
  return name in TITLES || /^parts\/[^/]+\/(reward|eval\/score)$/.test(name)
    || stages.some((stage) => stage.events.some((event) => event.message.includes(`: ${name} was `)));
}

function chooseCurve(name, isShown) {
  curveChoices.set(name, isShown);
  drawCurves();
}

function drawCurves() {
  const shown = tickedRuns(), stages = shown.flatMap((run) => run.stages);
  const logged = new Set(stages.flatMap((stage) => [stage, ...stage.rollbacks]).flatMap((one) => Object.keys(one.metrics)));
  const names = [...new Set([...Object.keys(TITLES), ...[...logged].sort()])].filter((name) => logged.has(name) && name !== "step");
  const charted = names.filter((name) => isCharted(name, stages)), others = names.filter((name) => !charted.includes(name)).sort();
  const charts = charted.map((name) => [name, shown.flatMap((run) => linesOf(run, name))]).filter(([, lines]) => lines.length);
  const none = !shown.length ? "Tick a run to see its curves." : names.length ? "Add a curve below." : "No step has finished yet.";
  put(byId("charts"), charts.length ? charts.map(([name, lines]) => chart(name, lines)) : html("p", { class: "quiet" }, none));
  if (document.activeElement !== byId("add-chart")) {
    put(byId("add-chart"), html("option", { value: "" }, "Add a curve…"), others.map((name) => html("option", {}, name)));
  }
  byId("add-chart").hidden = !others.length;
}

function linesOf(run, name) {
  const isLoss = (stage) => (stage.scores.before ?? stage.scores.after)?.measure === "loss";  // it has its own chart
  return run.stages.filter((stage) => name !== "eval/score" || !isLoss(stage)).flatMap((stage) => {
    const kept = pointsOf(stage, name);
    const undone = stage.rollbacks.map((rollback, n) => {
      const first = rollback.metrics.step[0];
      // It grew from steps that a later rollback may have undone too.
      const before = [...stage.rollbacks.slice(n + 1).filter((later) => later.metrics.step[0] < first), stage][0];
      return { run, stage, rollback, points: pointsOf(rollback, name), from: pointsOf(before, name).findLast((point) => point.step < first) };
    });
    return [{ run, stage, points: kept }, ...undone];
  }).filter((line) => line.points.length);
}

function pointsOf({ metrics }, name) {
  const bound = (side, row) => (name.endsWith("eval/score") ? metrics[name.replace(/score$/, side)]?.[row] : null);
  return (metrics[name] ?? [])
    .map((value, row) => ({ step: metrics.step[row], value, low: bound("low", row), high: bound("high", row) }))
    .filter((point) => typeof point.value === "number");
}

function nearest(points, step) {
  return points.reduce((best, point) => (Math.abs(point.step - step) < Math.abs(best.step - step) ? point : best));
}
