
// A run's cards: its curves, counters, bottleneck and events.

const RATING_TITLE = "Elo rating against past versions";
const gameCards = new Map();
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

function showCurves({ curve, teams, rating, marks, speed, health, config }) {
  // A point of the curve is [steps, seconds, return].
  const returns = curve.filter((point) => point[2] !== null).map((point) => [point[0], point[2]]);
  const speeds = stepsPerSecond(curve);
  const hasTarget = Number.isFinite(config?.target_return);
  setText($("return"), returns.length ? formatNumber(returns.at(-1)[1]) : "None yet");
  setText($("return-note"), hasTarget ? `target ${formatNumber(config.target_return)}` : "");
  const speedWhile = { stalled: "0", silent: "–" }[health.status];
  setText($("speed"), speedWhile ?? formatSpeed(speed));
  setText($("speed-note"), speedWhile ? `now; the mean was ${formatSpeed(speed)}` : "on average");

  // The curve lags by up to one row, so a mark may lie beyond its end.
  const options = { marks, end: Math.max(1, curve.at(-1)?.[0] ?? 0, ...marks.map(({ steps }) => steps)) };
  // The players' mean return in a zero-sum game is 0 however well they play.
  const isGame = teams.length > 0 || rating.length > 0;
  $("return-card").hidden = isGame && returns.every(([, value]) => Math.abs(value) < 1e-6);
  const teamCurves = teams.map(([team, points]) => [`Return of ${team}`, points]);
  showGameCurves(rating.length ? [[RATING_TITLE, rating], ...teamCurves] : teamCurves, options);
  if (!$("return-card").hidden) drawChart($("return-chart"), [{ points: returns }], options);
  drawChart($("speed-chart"), [{ points: speeds }], { ...options, fromZero: true });
}

// Each [title, points] has a card. The rating's leads, and the teams' follow the return's.
function showGameCurves(curves, options) {
  for (const [title, card] of gameCards) {
    if (!curves.some(([wanted]) => wanted === title)) {
      card.remove();
      gameCards.delete(title);
    }
  }
  for (const [title, points] of curves) {
    if (!gameCards.has(title)) {
      const chart = svgElement("svg", { role: "img", "aria-label": `${title}, against steps` });
      gameCards.set(title, element("section", "card game", element("h2", "", title), element("p", "", element("output")), chart));
      (title === RATING_TITLE ? $("return-card") : $("speed-chart").parentElement).before(gameCards.get(title));
    }
    const [value, chart] = gameCards.get(title).querySelectorAll("output, svg");
    setText(value, points.length ? formatNumber(points.at(-1)[1]) : "None yet");
    drawChart(chart, [{ points }], options);
  }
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
function showEvents(events, count) {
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
    eventRows.get(key).classList.toggle("discarded", Boolean(event.discarded));
  }
  setText($("events-note"), count > events.length ? `the latest ${events.length} of ${formatNumber(count)}` : "");
  $("events-card").hidden = !events.length;
}

function showRun(run) {
  $("run").hidden = !run || !(run.curve.length || run.state === "running");
  showEvents(run?.events ?? [], run?.event_count);
  if ($("run").hidden) return;
  showCounters(run);
  showBottleneck(run.bottleneck);
  showCurves(run);
}
