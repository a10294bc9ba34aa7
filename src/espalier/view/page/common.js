"use strict";
// All text reaches the page as text nodes or attributes, never as markup.

const REPORT = JSON.parse(document.getElementById("data").textContent);
const TOKEN = new URLSearchParams(location.search).get("token");
const runs = [];

const byId = (id) => document.getElementById(id);
const isKnown = (value) => value !== null && value !== undefined;
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const number = (value) => (isKnown(value) ? String(Number((Math.abs(value) < 1e-14 ? 0 : value).toPrecision(Math.abs(value) < 1000 ? 3 : 7))) : "none");
const total = (numbers) => numbers.reduce((sum, one) => sum + one, 0);
const signed = (value) => (value > 0 ? "+" : "") + number(value);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (isKnown(value)) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (isKnown(child) && child !== false) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const swatch = (colour) => html("span", { class: "swatch", style: `background: ${colour}` });

function put(node, ...children) {
  node.replaceChildren();
  fill(node, {}, children);
}

// What is drawn again takes the focus of the element that had the same `data-key`.
function keepingFocus(draw) {
  const key = document.activeElement?.dataset?.key;
  draw();
  if (key) document.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

// A long text shows its first lines, or its last, until the rest is asked for.
function folded(text, { lines = 12, fromEnd = false, draw = (part) => part, kind = null } = {}) {
  const all = text.replace(/\n+$/, "").split("\n"), most = 100 * lines;
  const block = html("pre", { class: kind });
  if (all.length <= lines + 2 && text.length <= most + 200) return fill(block, {}, [draw(all.join("\n"))]);
  const part = fromEnd ? all.slice(-lines).join("\n").slice(-most) : all.slice(0, lines).join("\n").slice(0, most);
  const more = html("button", { class: "link", onclick: () => put(block, draw(all.join("\n"))) }, `… Show all ${text.length.toLocaleString("en")} characters`);
  return fill(block, {}, fromEnd ? [more, draw(part)] : [draw(part), more]);
}

// Round numbers that enclose a range.
function ticks(low, high) {
  if (high - low < 1e-9 * Math.abs(high) || high === low) [low, high] = [low - Math.abs(low) / 2, high + (Math.abs(high) / 2 || 1)];
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= (high - low) / 5 - 1e-12 * power);
  const first = Math.floor(low / gap + 1e-3);  // what is less than a pixel out needs no further tick
  return Array.from({ length: Math.ceil(high / gap - 1e-3) - first + 1 }, (_, n) => (first + n) * gap);
}

// With as many digits as tell values a `gap` apart, on an axis that reaches `largest`.
function onScale(value, gap, largest) {
  const magnitude = (one) => Math.floor(Math.log10(Math.abs(one)) + 1e-6);
  if (largest >= 1e-3 && largest < 1e6) return value.toFixed(Math.max(0, -magnitude(gap)));
  return Math.abs(value) < gap / 2 ? "0" : value.toExponential(Math.max(0, magnitude(value) - magnitude(gap))).replace("+", "");
}

const reachOf = (levels) => Math.max(...levels.map(Math.abs));
const tickLabels = (levels) => levels.map((level) => onScale(level, levels[1] - levels[0], reachOf(levels)));

async function ask(path, body) {
  const headers = { "Content-Type": "application/json", ...(TOKEN && { Authorization: `Bearer ${TOKEN}` }) };
  const response = await fetch(`api/runs${path}`, { headers, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  const answer = await response.json().catch(() => ({ error: { message: "The server failed. Its log says why." } }));
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

// The address holds what is shown, so that a decision can be linked to and Back works.
function place() {
  const { tab, run, rollback, step, group, end, decision } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const isRun = /^\d+$/.test(run) && runs[run];
  return { tab: ["episodes", "settings"].includes(tab) ? tab : "curves", run: isRun ? Number(run) : Math.max(0, runs.findIndex((one) => one.stamp)), rollback, step, group, end, decision };
}

function link(changes) {
  return "#" + new URLSearchParams(Object.entries({ ...place(), ...changes }).filter(([, value]) => isKnown(value)));
}
