
// A sweep's or a search's runs: their curves in one chart, and a row for each that links to it.

const METRIC_TITLES = { "rollout/ep_rew_mean": "Return", "self_play/rating": "Elo rating" };
const runRows = new Map(); // kept from one reply to the next, since replacing a link would lose a click

function nameOf({ settings, seed }) {
  return [settings, seed !== null && `seed ${seed}`].filter(Boolean).join(" · ");
}

function makeRunRow(run, colour) {
  const link = Object.assign(element("a", "", nameOf(run)), { href: `?${new URLSearchParams({ run: run.folder })}` });
  const name = element("td", "run-name", link, element("small", "", run.folder));
  name.style.borderColor = colour;
  return element("tr", "", name, ...["", "number", "number", "number score"].map((kind) => element("td", kind)));
}

function showRunRows(runs, colourOf) {
  if (runs.map((run) => run.folder).join() !== [...runRows.keys()].join()) {
    const rows = runs.map((run) => [run.folder, runRows.get(run.folder) ?? makeRunRow(run, colourOf(run))]);
    runRows.clear();
    for (const [folder, row] of rows) runRows.set(folder, row);
    $("runs").replaceChildren(...runRows.values());
  }
  for (const { folder, status, headline, steps, curve, score } of runs) {
    const [, state, ...cells] = runRows.get(folder).children;
    if (state.textContent !== status) state.replaceChildren(pill(status));
    state.title = headline;
    [steps, curve.at(-1)?.[1], score].forEach((value, index) => setText(cells[index], formatNumber(value)));
  }
}

function showOverview({ name, kind, metric, runs }) {
  setHeading(`A ${kind} of ${counted(runs.length, "run")}`, name);
  $("overview").hidden = false;
  $("overview").className = kind;
  for (const id of ["overview-metric", "metric-column"]) setText($(id), METRIC_TITLES[metric] ?? metric);
  // Replicas share a colour. Steps of the golden angle keep any number of hues apart.
  const numbers = new Map([...new Set(runs.map((run) => run.settings))].map((settings, number) => [settings, number]));
  const colourOf = (run) => `oklch(0.76 0.14 ${(245 + 137.5 * numbers.get(run.settings)) % 360})`;
  showRunRows(runs, colourOf);
  const lines = runs.map((run) => ({ points: run.curve, name: nameOf(run), colour: colourOf(run) }));
  drawChart($("overview-chart"), lines, { end: Math.max(1, ...runs.map((run) => run.steps)) });
}

// Counts the runs in each state, and takes the tone of the worst.
function overviewHealth({ runs }) {
  const counts = new Map();
  for (const { status } of runs) counts.set(status, (counts.get(status) ?? 0) + 1);
  const tones = [...counts.keys()].map(toneOf);
  return {
    status: [...counts].map(([status, count]) => `${count} ${status}`).join(", ") || "starting",
    tone: ["bad", "wait", "good"].find((tone) => tones.includes(tone)) ?? "",
    headline: "",
  };
}
