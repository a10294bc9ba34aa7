"use strict";
const COLOURS = ["#1f6b43", "#c2571a", "#2a5fa8", "#8a3f9e", "#9a7b00", "#b02a52"];
const $ = (id) => document.getElementById(id);
let lines = [];
let chosen = 0;
let setup = {};
let drafts = {};  // by tool, what is filled in and not yet sent
let queue = Promise.resolve();

// Children that are strings become text nodes, so no note or error is ever read as markup.
function make(tag, attributes, ...children) {
  const isDrawn = ["svg", "line", "polyline", "text", "circle"].includes(tag);
  const node = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== false && value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child !== false && child !== null));
  return node;
}

const words = (name) => name.replaceAll("_", " ");
const overs = (balls) => `${Math.floor(balls / 6)}.${balls % 6}`;
const score = (innings) => `${innings.runs}/${innings.wickets} (${overs(innings.balls)})`;
const colour = (index) => COLOURS[index % COLOURS.length];

async function replay(body) {
  const response = await fetch("web/line" + location.search, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error?.message ?? answer.detail?.[0]?.msg);
  return answer;
}

// Changes take turns, so that quick clicks each build on the one before. One that fails changes nothing.
function change(work) {
  queue = queue.then(work).then(() => {
    draw();
    $("fault").hidden = true;
  }).catch((error) => {
    $("fault").textContent = `That did not work: ${error.message}`;
    $("fault").hidden = false;
  });
}

const play = (more, body = {}) => change(async () => {
  const line = lines[chosen];
  // A quick click may have come before its button was disabled.
  if (!line.plans_left && more.some((move) => move.name !== line.tools[0]?.name)) throw new Error("you must play before you plan again.");
  Object.assign(line, await replay({ ...setup, moves: [...line.moves, ...more], ...body }));
});

// A fork knows the turn at which it left its line. A rewind past that turn moves it.
function rewind(line, turn, isFork) {
  const { place } = line.turns[turn];
  change(async () => {
    const luck = isFork && $("fresh").checked ? [{ luck: 1e6 * lines.length + (setup.seed % 1e6) }] : [];
    const answer = await replay({ ...setup, moves: [...line.moves.slice(0, turn), ...luck] });
    if (isFork) chosen = lines.push({ ...answer, fork: { turn, place } }) - 1;
    else Object.assign(line, answer, turn < line.fork?.turn && { fork: { turn, place } });
  });
}

// `match` is what `draw` stores, from which the server can replay every line.
const openMatch = (match) => change(async () => {
  const replayed = await Promise.all(match.lines.map(async ({ moves, fork }) => ({ ...(await replay({ ...match.setup, moves })), fork })));
  [setup, lines, chosen, drafts] = [match.setup, replayed, match.chosen, {}];
});

function drawBoard({ fields, innings, result, rules }) {
  const totals = innings.map((one) => `${one.side ? "They" : "You"} ${score(one)}`);
  const rows = [make("p", { class: "score" }, result ?? totals.at(-1) ?? "Call the toss")];
  const say = (text) => rows.push(make("p", {}, text));
  if (result) say(totals.join(". "));
  if (innings.length && !result) {
    const { batter, bowler, field } = fields;
    const chase = fields.target ? `, ${fields.target - fields.runs} to win` : "";
    say(`You ${fields.state.toLowerCase()}: ${fields.balls_left} balls left${chase}. Par ${fields.par}, ${fields.phase}.` + (fields.free_hit ? " Free hit!" : ""));
    say(`Batter ${batter.player}, skill ${batter.skill}: likes ${batter.zone}, weak to ${batter.weak_to.join(" and ")}.`);
    say(`Bowler ${bowler.player}, skill ${bowler.skill}, ${bowler.style}. Field ${field.setting}, guarding ${field.guard}.`);
  }
  if (!innings.length) say(`${rules.overs} overs and ${rules.wickets} wickets, against the ${rules.opponent} captain.`);
  $("board").replaceChildren(...rows);
}

function input(name, schema, isRequired, value, skills) {
  const options = name === "player" && Object.keys(skills).length
    ? Object.entries(skills).map(([player, skill]) => [player, `${player} (skill ${skill})`])
    : schema.enum?.map((option) => [option, words(option)]);
  if (options) {
    const all = isRequired ? options : [["", "as it is"], ...options];
    return make("select", { name }, all.map(([own, text]) => make("option", { value: own, selected: own === value }, text)));
  }
  const limits = { min: schema.minimum, max: schema.maximum, maxlength: schema.maxLength, step: "any" };
  return make("input", { name, type: schema.type === "string" ? "text" : "number", required: isRequired, value, ...limits });
}

function toolForm(tool, line, isOff) {
  const last = drafts[tool.name] ?? line.moves.findLast((move) => move.name === tool.name)?.arguments ?? {};
  const fields = Object.entries(tool.parameters.properties).filter(([name]) => name !== "rationale");
  const onsubmit = (event) => {
    event.preventDefault();
    const given = [...new FormData(event.target)].filter(([, value]) => value !== "");
    delete drafts[tool.name];
    play([{ name: tool.name, arguments: Object.fromEntries(given) }]);
  };
  const oninput = (event) => (drafts[tool.name] = Object.fromEntries(new FormData(event.currentTarget)));
  return make("form", { onsubmit, oninput, title: tool.description, "data-tool": tool.name },
    fields.map(([name, schema]) => make("label", {}, words(name) + " ",
      input(name, schema, tool.parameters.required.includes(name), last[name], line.fields.skills ?? {}))),
    make("button", { disabled: isOff }, words(tool.name)));
}

function drawTools(line) {
  const [first, ...others] = line.tools.map((tool, index) => toolForm(tool, line, index > 0 && !line.plans_left));
  const left = line.plans_left
    ? make("p", { id: "plans-left" }, `Each takes a turn, and you have ${line.plans_left} left before you must play.`)
    : make("p", { id: "plans-left", class: "error" }, "Play now. One more turn without play would bring a default ball, and cost reward.");
  const open = $("tools").querySelector("details")?.open ?? true;
  const more = others.length ? [make("details", { open }, make("summary", {}, "Plans, players and notes"), left, others)] : [];
  $("tools").replaceChildren(first ?? "The match is over. Rewind or fork it in the commentary.", ...more);
  $("watch").style.display = line.result ? "none" : "";
  const select = $("watch").elements.captain;
  if (!select.length) select.append(...line.captains.map((name) => make("option", { selected: name === "expert" }, name)));
}

function drawRubrics({ fields, rubrics, reward }) {
  const plan = Object.entries(fields.plan ?? {}).map(([part, value]) => `${words(part)}: ${value}`).join(", ");
  const figures = Object.entries({ ...rubrics, reward }).map(([name, value]) =>
    make("div", {}, make("dt", {}, name), make("dd", {}, value.toFixed(2))));
  $("rubrics").replaceChildren(make("p", {}, plan || "No plan yet."), make("p", {}, fields.note ?? ""), make("dl", {}, figures));
}

function drawChart() {
  const { overs: length, par } = lines[chosen].rules;
  const balls = (line) => line.turns.map((turn) => turn.ball).filter(Boolean);
  const top = 1.1 * Math.max(par, ...lines.flatMap(balls).map((ball) => ball.runs));
  const x = (ball) => 36 + (ball / (6 * length)) * 484;
  const y = (runs) => 190 - (runs / top) * 180;
  const text = (left, height, anchor, content) => make("text", { x: left, y: height, "text-anchor": anchor, fill: "#55655b" }, String(content));
  const parts = [make("line", { x1: x(0), y1: y(0), x2: x(6 * length), y2: y(par), stroke: "#aab4ac", "stroke-width": 6, opacity: 0.5 })];
  for (let runs = 0; runs < top; runs += top > 200 ? 50 : top > 80 ? 20 : 10) {
    parts.push(make("line", { x1: x(0), x2: x(6 * length), y1: y(runs), y2: y(runs), stroke: "#edf0eb" }), text(30, y(runs) + 4, "end", runs));
  }
  for (let over = 0; over <= length; over += Math.ceil(length / 10)) parts.push(text(x(6 * over), 206, "middle", over));
  lines.forEach((line, index) => [0, 1].forEach((side) => {
    const own = balls(line).filter((ball) => ball.side === side);
    const points = [{ balls: 0, runs: 0 }, ...own].map((ball) => `${x(ball.balls)},${y(ball.runs)}`).join(" ");
    parts.push(make("polyline", { points, fill: "none", stroke: colour(index), "stroke-width": index === chosen ? 2.5 : 1.2, "stroke-dasharray": side ? "5 4" : false }));
    parts.push(...own.filter((ball) => ball.name.endsWith("W")).map((ball) => make("circle", { cx: x(ball.balls), cy: y(ball.runs), r: 4, fill: colour(index) })));
  }));
  parts.push(text(278, 224, "middle", "Overs. Solid: you. Dashed: they. Dots: wickets. Grey: par."));
  $("chart").replaceChildren(make("svg", { viewBox: "0 0 530 230", role: "img", "aria-label": "Runs by over" }, parts));
}

function drawLines() {
  const total = (line, side) => line.innings.filter((one) => one.side === side).map(score)[0] ?? "";
  const head = make("tr", {}, ["Line", "You", "They", "Result", "Reward"].map((name) => make("th", {}, name)));
  $("lines").replaceChildren(head, ...lines.map((line, index) => make("tr", { class: index === chosen && "chosen" },
    make("td", {}, make("button", { style: `color: ${colour(index)}`, onclick: () => { chosen = index; draw(); } }, line.fork ? `Fork ${index} at ${line.fork.place}` : "Main")),
    [total(line, 0), total(line, 1), line.result ?? "", line.reward.toFixed(2)].map((text) => make("td", {}, text)))));
}

function drawCommentary(line) {
  const items = line.turns.map(({ ball, calls, told, error }, index) => {
    const number = ball ? ball.balls - (/wd|nb/.test(ball.name) ? 0 : 1) : 0;
    const place = ball ? `${Math.floor(number / 6)}.${(number % 6) + 1}` : "";
    return make("li", {}, make("b", {}, place),
      make("span", {}, ball ? `${ball.said} ${ball.side ? "They" : "You"} ${ball.runs}/${ball.wickets}.` : told.join(" "),
        error && make("span", { class: "error" }, ` ${error}`), make("small", {}, words(calls.join(" ")).replaceAll(",", ", ").replaceAll("(", " ("))),
      make("button", { onclick: () => rewind(line, index, false), title: "Undo this and all after it" }, "Rewind"),
      make("button", { onclick: () => rewind(line, index, true), title: "Keep this line, and try another from here" }, "Fork"));
  });
  $("commentary").replaceChildren(...items.reverse());
}

function draw() {
  for (const part of [drawBoard, drawTools, drawRubrics, drawChart, drawLines, drawCommentary]) part(lines[chosen]);
  $("new").elements.overs.placeholder = lines[chosen].rules.overs;
  sessionStorage.setItem("match", JSON.stringify({ setup, chosen, lines: lines.map(({ moves, fork }) => ({ moves, fork })) }));
}

function start() {
  const { seed, overs: length } = $("new").elements;
  openMatch({ setup: { seed: Number(seed.value), overs: Number(length.value) || null }, lines: [{ moves: [] }], chosen: 0 });
}

$("new").onsubmit = (event) => { event.preventDefault(); start(); };
$("watch").onsubmit = (event) => {
  event.preventDefault();
  play([], { watch: event.target.elements.captain.value, to_end: event.submitter.value === "match" });
};

const stored = JSON.parse(sessionStorage.getItem("match"));
if (stored) {
  for (const name of ["seed", "overs"]) $("new").elements[name].value = stored.setup[name] ?? "";
  openMatch(stored);
} else {
  start();
}
