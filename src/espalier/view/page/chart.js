// One chart: its axes, stages, lines and events, and the values under the pointer.

const UNDONE = "#b3261e";
const LETTER = 6.4;
const MOST_READ = 10;

function chart(name, lines) {
  const shown = [...new Set(lines.map((line) => line.run))];
  const points = lines.flatMap((line) => line.points), stages = shown.flatMap((run) => run.stages);
  const lastStep = Math.max(1, ...stages.flatMap((stage) => [stage, ...stage.rollbacks]).map((one) => one.metrics.step.at(-1) ?? 0));
  const levels = ticks(
    points.reduce((least, point) => Math.min(least, point.low ?? point.value), Infinity),
    points.reduce((most, point) => Math.max(most, point.high ?? point.value), -Infinity));
  const labels = tickLabels(levels);
  const left = Math.max(BOX.left - 12, 12 + LETTER * Math.max(...labels.map((label) => label.length)));
  const top = BOX.top + (stages.some((stage) => stage.name) ? 16 : 0);
  const x = (step) => left + ((BOX.right - left) * step) / lastStep;
  const y = (value) => BOX.bottom - ((BOX.bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const [readout, cursor] = [html("div", { class: "readout", hidden: "" }), svg("path", { stroke: "#0005", "pointer-events": "none" })];
  const read = (event) => {
    const frame = picture.getBoundingClientRect(), scale = BOX.width / frame.width;
    const [across, down] = [(event.clientX - frame.left) * scale, (event.clientY - frame.top) * scale];
    const { step } = nearest(points, ((across - left) / (BOX.right - left)) * lastStep);
    put(readout, readings(lines, step, levels, (point) => Math.abs(y(point.value) - down)));
    cursor.setAttribute("d", `M${x(step)},${top}V${BOX.bottom}`);
    readout.classList.toggle("left", across > BOX.width / 2);
    readout.hidden = false;
  };
  const leave = () => {
    readout.hidden = true;
    cursor.removeAttribute("d");
  };
  const picture = svg("svg", { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", "aria-label": name, onpointermove: read, onpointerleave: leave },
    stageMarks(stages, x),
    levels.map((level, n) => [
      svg("line", { x1: left, x2: BOX.right, y1: y(level), y2: y(level), stroke: "#e8ece9" }),
      svg("text", { class: "level", x: left - 6, y: y(level) + 4, "text-anchor": "end" }, labels[n])]),
    ticks(0, lastStep).filter((step) => Number.isInteger(step) && step <= lastStep).map((step) =>
      svg("text", { x: x(step), y: BOX.height - 6, "text-anchor": "middle" }, step || "step 0")),
    cursor,
    lines.map((line) => svg("g", { "data-run": runs.indexOf(line.run) },
      line.rollback ? undoneCurve(line, shown.length > 1 ? line.run.colour : UNDONE, x, y) : curve(line.points, line.run.colour, x, y))),
    shown.map((run) => eventMarks(run, x, top)));
  const title = titleOf(name);
  const remove = html("button", { class: "link", "aria-label": `Remove ${title}`, title: "Remove this curve", onclick: () => chooseCurve(name, false) }, "×");
  const key = lines.some((line) => line.rollback) && html("small", { class: "error" }, "- - ✕ rolled back");
  return html("figure", {}, html("figcaption", {}, html("span", { title: name }, title), key, remove), picture, readout);
}

// Where runs begin a stage at different steps, the earliest has its name.
function stageMarks(stages, x) {
  const starts = [...new Map(stages.filter((one) => one.name).map((one) => [`${one.offset} ${one.name}`, one])).values()];
  let taken = 0;
  return starts.sort((a, b) => a.offset - b.offset).map(({ name, offset }, n) => {
    const isNamed = starts.findIndex((one) => one.name === name) === n;
    const at = Math.min(x(offset) + 4, BOX.width - LETTER * name.length), isCrowded = at < taken;
    if (isNamed && !isCrowded) taken = at + LETTER * (name.length + 1);
    return [
      svg("path", { d: `M${x(offset)},4V${BOX.bottom}`, stroke: "#9aa59f" }),
      isNamed && svg("text", { class: "stage", x: at, y: isCrowded ? 24 : 12 }, name)];
  });
}

// An event of steps that were undone belongs to their line, and not to the steps that were made again.
function eventMarks(run, x, top) {
  return run.stages.map((stage) => stage.events.filter((event) => !event.rollback).map((event) => svg("path", {
    class: "event", d: `M${x(stage.offset + event.step)},${BOX.bottom}V${top}l-5,-9h10l-5,9`, stroke: UNDONE, fill: run.colour, "stroke-dasharray": "3 2",
  }, svg("title", {}, `${run.name}, step ${stage.offset + event.step}: ${event.message}`))));
}

const polyline = (points, x, y, attributes) => svg("polyline", {
  points: points.map((point) => `${x(point.step).toFixed(1)},${y(point.value).toFixed(1)}`).join(" "),
  fill: "none", "stroke-width": 1.8, "stroke-linejoin": "round", ...attributes,
});

// A long curve is drawn faintly, under its moving mean.
function curve(points, colour, x, y) {
  const half = Math.floor(points.length / 40);
  if (half) {
    const mean = (window) => total(window.map((point) => point.value)) / window.length;
    const smooth = points.map(({ step }, n) => ({ step, value: mean(points.slice(Math.max(0, n - half), n + half + 1)) }));
    return [polyline(points, x, y, { stroke: colour, opacity: 0.22 }), polyline(smooth, x, y, { stroke: colour })];
  }
  return [polyline(points, x, y, { stroke: colour }), points.map((point) => svg("g", { fill: colour, stroke: colour },
    svg("circle", { cx: x(point.step), cy: y(point.value), r: 2 }),
    isKnown(point.low) && svg("path", { d: `M${x(point.step)},${y(point.low)}V${y(point.high)}` })))];
}

function undoneCurve({ points, from, stage, rollback }, colour, x, y) {
  const last = points.at(-1), cause = stage.events.findLast((event) => event.rollback === rollback.number);
  return [
    polyline([...(from ? [from] : []), ...points], x, y, { class: "undone", stroke: colour, "stroke-dasharray": "4 3" }),
    svg("path", { class: "rollback", d: `M${x(last.step) - 4},${y(last.value) - 4}l8,8m0,-8l-8,8`, stroke: UNDONE, "stroke-width": 2 },
      svg("title", {}, cause?.message ?? "Rolled back"))];
}

// A run without a value at this step gives its nearest, and says which step that is.
function readings(lines, step, levels, distance) {
  const found = lines.map((line) => ({ ...line, point: nearest(line.points, step) }));
  const away = (one) => Math.abs(one.point.step - step);
  const isNearest = (one) => !found.some((other) => other.run === one.run && !other.rollback && away(other) < away(one));
  const read = found.filter((one) => (one.rollback ? !away(one) : isNearest(one))).sort((a, b) => distance(a.point) - distance(b.point));
  const rows = read.slice(0, MOST_READ).sort((a, b) => b.point.value - a.point.value).map(({ run, stage, rollback, point }) => {
    const isCoarse = Math.abs(Number(number(point.value)) - point.value) > (levels[1] - levels[0]) / 20;
    const about = [runs.length > 1 && run.name, stage.name, rollback && "rolled back", point.step !== step && `at step ${point.step}`];
    return html("div", {}, swatch(run.colour),
      html("b", {}, isCoarse ? onScale(point.value, (levels[1] - levels[0]) / 10, reachOf(levels)) : number(point.value)),
      ` ${about.filter(Boolean).join(", ")}`);
  });
  return [html("div", {}, `Step ${step}`), rows, read.length > MOST_READ && html("div", {}, `and ${read.length - MOST_READ} further from the pointer`)];
}
