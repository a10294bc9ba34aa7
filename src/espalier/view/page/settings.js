// The settings of the ticked runs and of their stages. Those that differ come first.

function drawSettings() {
  const shown = tickedRuns(), wanted = byId("setting-search").value.trim().toLowerCase();
  const owners = shown.flatMap((run) => run.stages.map((stage) => ({ run, stage })));
  const valueOf = (key) => ({ stage }) => asText(stage.settings[key]) ?? "(not set)";
  const rows = [...new Set(owners.flatMap(({ stage }) => Object.keys(stage.settings)))]
    .map((key) => ({ key, values: [...new Set(owners.map(valueOf(key)))] }))
    .filter(({ key, values }) => [key, ...values].some((text) => text.toLowerCase().includes(wanted)));
  const nameOf = ({ run, stage }) => html("span", { class: "owner" },
    shown.length > 1 && [swatch(run.colour), run.name, stage.name && ", "], stage.name && `stage ${stage.name}`);
  const row = ({ key, values }) => html("tr", { class: values.length > 1 ? "differs" : null }, html("td", {}, key), html("td", {}, values.map((value) =>
    html("div", {}, html("code", {}, value), values.length > 1 && owners.filter((owner) => valueOf(key)(owner) === value).map(nameOf)))));
  const table = (title, own) => own.length > 0 && [html("h3", {}, title), html("table", {}, own.map(row))];
  const [chosen, made] = [false, true].map((isMade) => rows.filter(({ key }) => key.startsWith("provenance.") === isMade));
  put(byId("setting-tables"),
    presentRuns().length > 1 && html("p", { class: "quiet" }, `Showing the ${counted(shown.length, "run")} that ${shown.length === 1 ? "is" : "are"} ticked under Curves.`),
    table("What differs", chosen.filter(({ values }) => values.length > 1)),
    table(owners.length > 1 ? "What is the same" : "Settings", chosen.filter(({ values }) => values.length === 1)),
    table("Versions and inputs", made),
    shown.length > 0 && !rows.length && html("p", { class: "quiet" }, "No setting matches."));
}
