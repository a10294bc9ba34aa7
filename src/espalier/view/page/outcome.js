// How the chosen episode ended, why it got its reward, and what it changed.

const OF_EPISODES = ["feedback", "tests_output", "diff", "agent_output", "no_fork"];
const ENDINGS = {
  turns: "It reached rollout.max_turns.",
  max_turns_reached: "It reached rollout.max_turns.",
  context: "It filled the context.",
  overlong: "It filled the context.",
  timeout: "It ran out of time.",
  playout: "A scripted player finished it.",
};

const hasRewards = (path) => path.some((node) => !node.rewards || Object.keys(node.rewards).length);

function drawOutcome(path) {
  const last = path.at(-1), sum = returnOf(path), { feedback, tests_output: tests, diff, agent_output: output } = last.notes;
  const parts = {};
  for (const node of path) for (const [name, value] of Object.entries(node.rewards ?? {})) parts[name] = (parts[name] ?? 0) + value;
  const verdict = hasFailed(last) ? "Failed, which counts against the model. " : { true: "Solved. ", false: "Not solved. " }[last.success] ?? "";
  const earnings = !hasRewards(path) ? "No reward was given." : isKnown(sum) ? `Return ${number(sum)}.` : "Unscored.";
  const cut = path.filter((node) => node.truncated).map((node) => node.turn);
  const remarks = [
    last.notes.task && `The task is “${asText(last.notes.task)}”.`,
    isKnown(sum) && Object.keys(parts).length > 1 && `Its parts are ${Object.entries(parts).map(([name, value]) => `${name} ${number(value)}`).join(", ")}.`,
    endingWords(last.ending).map((ending) => ENDINGS[ending] ?? `Its ending is “${ending}”.`)[0],
    cut.length > 0 && `The reply of turn ${cut.join(", ")} was cut off at the token limit.`,
    path.some((node) => node.notes.restart) && "It is a restart, so it counts in no mean return.",
  ];
  const section = (title, body) => [html("h3", {}, title), body];
  put(byId("outcome"), html("div", { class: `panel ${hasFailed(last) || last.success === false ? "bad" : last.success ? "good" : ""}` },
    html("b", {}, verdict, earnings), " ", remarks.filter(Boolean).join(" "),
    isKnown(last.error) && folded(last.error, { kind: "error" }),
    isKnown(feedback) && section("Feedback", folded(asText(feedback))),
    isKnown(tests) && section("What the tests printed", tests ? folded(asText(tests), { fromEnd: true }) : "Nothing."),
    isKnown(diff) && section("What it changed", diff ? folded(asText(diff), { lines: 40, draw: diffLines, kind: "diff" }) : "No file."),
    output ? html("details", {}, html("summary", {}, "What the agent's program printed"), folded(asText(output), { fromEnd: true })) : null));
}

function diffLines(text) {
  const kindOf = (line) => (/^(--- (a\/|\/dev\/null)|\+\+\+ (b\/|\/dev\/null)|[A-Z[])/.test(line) ? "file" : { "+": "added", "-": "removed", "@": "quiet" }[line[0]]);
  return text.split("\n").map((line) => html("div", { class: kindOf(line) }, line || " "));
}
