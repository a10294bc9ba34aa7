// Shows what the address names, and follows runs as they train, appear and go.

const POLL_MILLISECONDS = 2000;
const wasSeen = new Set();  // the numbers of the runs that this page has shown

function show() {
  const { tab, run, rollback } = place();
  for (const anchor of byId("tabs").children) {
    anchor.href = link({ tab: anchor.dataset.tab });
    anchor.setAttribute("aria-current", anchor.dataset.tab === tab);
    byId(anchor.dataset.tab).hidden = anchor.dataset.tab !== tab;
  }
  drawTab();
  if (tab !== "episodes") return;
  if (search?.run !== run || search.rollback !== rollback) startSearch();
  markEpisode();
  openTree();
}

function drawTab() {
  const parts = { curves: [drawScores, drawEvents, drawCurves], episodes: [drawNews], settings: [drawSettings] }[place().tab];
  keepingFocus(() => [drawRunChoice, ...parts].forEach((draw) => draw()));
}

function drawRunChoice() {
  const { tab, run: chosen } = place();
  if (document.activeElement !== byId("run")) {
    put(byId("run"), runs.map((run, n) => (run.stamp || n === chosen) && html("option", { value: n }, run.name)));
  }
  byId("run").value = chosen;
  byId("run").hidden = runs.length < 2 || tab !== "episodes";
}

function drawOverview() {
  const present = presentRuns();
  document.title = `${present.length > 3 ? counted(present.length, "run") : present.map((run) => run.name).join(", ")} · Espalier`;
  put(byId("status"), present.length === 1 ? `${present[0].name}: ${statusText(present[0])}` : counted(present.length, "run"));
  colourRuns();
  present.forEach((run) => wasSeen.add(runs.indexOf(run)));
  drawTab();
}

function notify(messages) {
  if (messages.join("") !== byId("notice").textContent) put(byId("notice"), messages.map((text) => html("div", {}, text)));
  byId("notice").hidden = !messages.length;
}

function remarks() {
  const own = (run) => (run.stamp ? [run.reason, run.stages.at(-1).note, ...run.warnings] : ["This run was deleted or moved away."]);
  return runs.filter((run, n) => wasSeen.has(n)).flatMap((run) => own(run).filter(Boolean).map((text) => `${run.name}: ${text}`));
}

async function refresh() {
  try {
    const stamps = await ask("");
    const isFirst = !runs.length, isKept = ({ name, stamp }, n) => runs[n]?.stamp === stamp && runs[n].name === name;
    const fresh = await Promise.all(stamps.map((one, n) => (isKept(one, n) ? runs[n] : ask(`/${n}`))));
    if (fresh.some((run, n) => run !== runs[n])) {
      runs.splice(0, runs.length, ...fresh);
      drawOverview();
    }
    if (isFirst) start();
    notify(remarks());
  } catch (error) {
    notify([`The viewer cannot reach its server: ${error.message}`]);
  }
  setTimeout(refresh, POLL_MILLISECONDS);
}

function start() {
  byId("run").onchange = (event) => (location.hash = `tab=episodes&run=${event.target.value}`);
  byId("attempt").onchange = ({ target: { value } }) => (location.hash = `tab=episodes&run=${place().run}${value && `&rollback=${value}`}`);
  byId("add-chart").onchange = (event) => {
    event.target.blur();
    chooseCurve(event.target.value, true);
  };
  byId("filters").onsubmit = (event) => {
    event.preventDefault();
    startSearch();
  };
  byId("filters").elements.result.onchange = startSearch;
  byId("setting-search").oninput = drawSettings;
  addEventListener("hashchange", show);
  show();
}

if (REPORT) {
  runs.push(REPORT.overview);
  byId("filters").hidden = true;
  drawOverview();
  notify(remarks());
  start();
} else {
  for (const section of document.querySelectorAll("section")) section.hidden = true;
  refresh();
}
