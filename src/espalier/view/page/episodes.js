// The list of episodes. The server answers in short stretches, and says where to go on.

const PAGE = 50;
let search = null;

const rollbacksOf = (run) => run.stages.flatMap((stage) => stage.rollbacks);

function startSearch() {
  const { run, rollback } = place();
  const filters = Object.fromEntries([...new FormData(byId("filters")), ["rollback", rollback ?? 0]].filter(([, value]) => value !== ""));
  const seen = { traced: runs[run].traced, rollbacks: rollbacksOf(runs[run]).length };
  search = { run, rollback, filters, seen, next: {}, count: 0, unreadable: [], endings: new Set(), roles: new Set() };
  put(byId("found"));
  drawNews();
  if (!REPORT) return findMore(search);
  const samples = REPORT.episodes.filter((one) => one.rollback === Number(rollback ?? 0));
  put(byId("found"), samples.map(episodeRow));
  put(byId("more"), samples.length ? "The best and the worst episode of a few steps, newest first." : "This run has no traces.");
}

// What a live run has done since the search began.
function drawNews() {
  if (!search) return;
  const run = runs[search.run], undone = rollbacksOf(run).filter((one) => one.traced.length);
  const newer = run.traced.filter((step) => step > (search.seen.traced.at(-1) ?? 0)).length;
  const news = rollbacksOf(run).length > search.seen.rollbacks ? "The run has rolled back." : newer ? `The run has ${counted(newer, "newer step")}.` : "";
  byId("news").hidden = !news || Boolean(search.rollback);
  put(byId("news"), news, " ", html("button", { onclick: startSearch }, "Show"));
  if (document.activeElement !== byId("attempt")) {
    put(byId("attempt"), html("option", { value: "" }, "The steps that count"), undone.map(({ number, traced }) =>
      html("option", { value: number }, `Undone by rollback ${number} (to step ${traced.at(-1)})`)));
  }
  byId("attempt").value = search.rollback ?? "";
  byId("attempt").hidden = !undone.length;
}

async function findMore(own) {
  try {
    for (const wanted = own.count + PAGE; own.next && own.count < wanted; ) {
      put(byId("more"), own.next.last_step ? `Searching step ${own.next.last_step}…` : "Searching…");
      const page = await ask(`/${own.run}/episodes?${new URLSearchParams({ ...own.filters, ...own.next })}`);
      if (own !== search) return;
      fill(byId("found"), {}, page.episodes.map(episodeRow));
      Object.assign(own, { next: page.next, count: own.count + page.episodes.length });
      own.unreadable.push(...page.unreadable);
      for (const kind of ["endings", "roles"]) {
        page[kind].forEach((name) => own[kind].add(name));
        put(byId(kind), [...own[kind]].map((name) => html("option", { value: name })));
      }
    }
    const none = runs[own.run].traced.length ? "No episode matches. " : "This run has no traces yet. ";
    put(byId("more"), own.count ? `${counted(own.count, "episode")}, newest first. ` : none,
      own.unreadable.length > 0 && `The trace of step ${own.unreadable.join(", ")} cannot be read. `,
      own.next && html("button", { onclick: () => findMore(own) }, "More"));
    markEpisode();
  } catch (error) {
    if (own === search) put(byId("more"), html("span", { class: "error" }, error.message));
  }
}

// An ending that says nothing beyond "it ended" is left out.
const endingWords = (ending, isCut) => [!["done", "agent_completed"].includes(ending) && (ending ?? "unfinished"), isCut && "cut off"].filter(Boolean);

function episodeRow({ step, rollback, group, part, id, reward, has_rewards: isRewarded, ending, success, failed, cut, turns, prompt, preview }) {
  const href = link({ tab: "episodes", rollback: rollback || null, step, group, end: id, decision: null });
  const { name } = stageAt(runs[search.run], step);
  return html("a", { class: "episode", href, "data-episode": `${step}:${id}` },
    html("span", { class: "quiet" }, [`Step ${step}${name && ` (${name})`}`, part, counted(turns, "turn"), ...endingWords(ending, cut)].filter(Boolean).join(", ")),
    html("b", { class: failed ? "error" : null }, failed ? "failed, " : success ? "✓ " : "", isRewarded && (isKnown(reward) ? number(reward) : "unscored")),
    html("small", {}, prompt),
    html("code", {}, preview || "(no reply)"));
}

function markEpisode() {
  const { step, end } = place();
  for (const row of byId("found").children) row.setAttribute("aria-current", row.dataset.episode === `${step}:${end}`);
}
