
// A run's cards: its curves, counters, bottleneck and events.

const MARKED_EVENTS = ["fault", "stall", "error"];
const gameCards = [];
const eventRows = new Map(); // kept from one reply to the next, so that an opened row stays open

function formatClock(seconds) {
  return [seconds / 3600, (seconds / 60) % 60, seconds % 60]
    .map((part) => String(Math.floor(part || 0)).padStart(2, "0"))
    .join(":");
}

function showCounters({ curve, episodes, seconds, restarts }) {
  const counters = {
    Steps: formatNumber(curve.at(-1)?.[0]),
    Episodes: formatNumber(episodes),
    Time: formatClock(seconds),
    Restarts: formatNumber(restarts),
  };
  $("counters").replaceChildren(
    ...Object.entries(counters).map(([name, text]) => element("div", "", element("dt", "", name), element("dd", "", text))),
  );
}

// Rounds as the run's own last line does.
function formatSpeed(speed) {
  return speed?.toLocaleString("en", speed >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 }) ?? "–";
}

function showCurves({ curve, teams, rating, events, speed, health, config }) {
  // A point of the curve is [steps, seconds, return].
  const returns = curve.filter((point) => point[2] !== null).map((point) => [point[0], point[2]]);
  const speeds = stepsPerSecond(curve);
  const hasTarget = Number.isFinite(config?.target_return);
  setText($("return"), returns.length ? formatNumber(returns.at(-1)[1]) : "None yet");
  setText($("return-note"), hasTarget ? `target ${formatNumber(config.target_return)}` : "");
  const speedWhile = { stalled: "0", silent: "–" }[health.status];
  setText($("speed"), speedWhile ?? formatSpeed(speed));
  setText($("speed-note"), speedWhile ? `now; the mean was ${formatSpeed(speed)}` : "on average");

  // The curve lags by up to one row, so the latest start's events may lie beyond its end.
  const latestEvents = events.slice(Math.max(0, events.findLastIndex(({ kind }) => kind === "start")));
  const end = Math.max(1, curve.at(-1)?.[0] ?? 0, ...latestEvents.map(({ steps }) => steps));
  const marked = events.filter(({ kind, steps }) => steps !== null && MARKED_EVENTS.includes(kind));
  drawChart($("return-chart"), returns, { end, events: marked, fromZero: false });
  drawChart($("speed-chart"), speeds, { end, events: marked, fromZero: true });
  const gameCurves = teams.map(([team, points]) => [`Return of ${team}`, points]);
  if (rating.length) gameCurves.push(["Elo rating against past versions", rating]);
  showGameCurves(gameCurves, { end, events: marked, fromZero: false });
}

// Each [title, points] has a card, between the return's and the speed's.
function showGameCurves(curves, options) {
  while (gameCards.length > curves.length) gameCards.pop().remove();
  curves.forEach(([title, points], index) => {
    if (!gameCards[index]) {
      const chart = svgElement("svg", { role: "img" });
      gameCards.push(element("section", "card game", element("h2"), element("p", "", element("output")), chart));
      $("speed-chart").parentElement.before(gameCards[index]);
    }
    const [heading, value, chart] = gameCards[index].querySelectorAll("h2, output, svg");
    setText(heading, title);
    setText(value, points.length ? formatNumber(points.at(-1)[1]) : "None yet");
    chart.setAttribute("aria-label", `${title}, against steps`);
    drawChart(chart, points, options);
  });
}

function showBottleneck(bottleneck) {
  $("bottleneck").hidden = !bottleneck;
  if (!bottleneck) return;
  const { stage, settings, advice } = bottleneck;
  setText($("stage"), stage);
  setText($("advice"), settings.length ? `Try ${settings.join(" ")}. ${advice}` : advice);
}

function makeEventRow({ time, steps, kind, text }) {
  const clock = new Date(1000 * time).toLocaleTimeString("en-GB");
  const when = element("small", "", steps === null ? clock : `${clock} · step ${formatNumber(steps)}`);
  const headline = headlineOf(text);
  const rest = text.slice(headline.length + 1);
  const body = rest
    ? element("details", "", element("summary", "", headline), element("pre", "", rest))
    : element("p", "", headline);
  return element("li", kind, element("div", "row", pill(kind), when), body);
}

// Lists the newest event first.
function showEvents(events) {
  const byKey = new Map(events.map((event) => [`${event.time} ${event.kind} ${event.text}`, event]));
  for (const [key, row] of eventRows) {
    if (!byKey.has(key)) {
      row.remove();
      eventRows.delete(key);
    }
  }
  for (const [key, event] of byKey) {
    if (!eventRows.has(key)) {
      eventRows.set(key, makeEventRow(event));
      $("events").prepend(eventRows.get(key));
    }
  }
  $("events-card").hidden = !events.length;
}

function showRun(run) {
  $("run").hidden = !run || !(run.curve.length || run.state === "running");
  showEvents(run?.events ?? []);
  if ($("run").hidden) return;
  showCounters(run);
  showBottleneck(run.bottleneck);
  showCurves(run);
}
