
// Polls the viewer, and shows the heading, the notice and the processes.

const REPLY_TIMEOUT_MS = 5000;
const DISCONNECTED = {
  status: "disconnected",
  headline: "The viewer has stopped, or the tunnel to it has closed. What is below is out of date.",
};
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const chosenRun = new URLSearchParams(location.search).get("run") ?? ""; // its folder in a sweep
let state = null; // the latest reply from /state

// Returns what a process's row may claim, given the status at the top of the page.
function shownState(processState, status) {
  if (status === "disconnected" || status === "silent") return "unknown";
  if (status !== "stalled") return processState;
  return { collecting: "stalled", serving: "waiting", learning: "waiting" }[processState] ?? processState;
}

function showProcesses({ run, servers }, status) {
  const ranks = run?.ranks ?? [];
  const lists = {
    "Env servers": servers.filter((server) => !server.inline).map((server) => [server.address, counted(server.envs, "env"), server.state]),
    Actors: ranks.flatMap((rank) => rank.actors).map((actor) => [actor.name, counted(actor.groups, "group"), actor.state]),
    Ranks: ranks.map(({ host, learning }, number) => [
      `Rank ${number} on ${host}`, `${Math.round(100 * learning)}% busy`, learning >= 0.5 ? "learning" : "waiting",
    ]),
  };
  $("processes").replaceChildren();
  for (const [heading, rows] of Object.entries(lists).filter(([, rows]) => rows.length)) {
    $("processes").append(element("h2", "", heading), ...rows.map(([name, detail, processState]) =>
      element("div", "row", element("span", "", name), element("small", "", detail), pill(shownState(processState, status))),
    ));
  }
}

function serverNotice({ address, state, problem }) {
  if (state === "gone") return `The env server at ${address} has gone. Its pictures will return when it does.`;
  return problem && `${address}: ${problem}`;
}

function currentHealth({ overview, run, servers }) {
  if (overview) return overviewHealth(overview);
  // An actor that is starting or being replaced already shows in the run's own state.
  const isNews = ({ inline, state }) => !inline || (state !== "gone" && run.health.status === "running");
  const lines = servers.filter(isNews).map(serverNotice);
  if (!run) {
    if (servers[0].state === "idle") lines.push("No run is using this server. Pictures will appear when one does.");
    if (servers[0].state === "busy") lines.push("A worker has yet to give its first pictures. It may be making its environments.");
    if (servers[0].state === "not answering") lines.push("A worker does not answer. It is in a long step, or stopped.");
    return { status: servers[0].state, headline: lines.filter(Boolean).join("\n") };
  }
  if (run.health.status === "running" && !servers.length) {
    lines.push("Its env servers give no pictures.");
  }
  return { ...run.health, headline: [run.health.headline, ...lines].filter(Boolean).join("\n") };
}

function showHealth({ status, headline, details = "", tone = toneOf(status) }) {
  $("state").className = `pill ${tone}`;
  setText($("state"), status);
  $("notice").className = toneOf(status === "running" ? "" : status);
  $("notice").hidden = !headline;
  setText($("headline"), headline);
  setText($("details"), details);
  document.body.classList.toggle("disconnected", status === "disconnected");
  if (state?.servers) showProcesses(state, status);
}

function setHeading(title, subtitle) {
  setText($("title"), title);
  setText($("subtitle"), subtitle);
  document.title = `${title} · Rollcast`;
}

function showHeading({ run, servers, part_of }) {
  const config = run?.config;
  const environment = config?.environment ?? servers.find((server) => server.name)?.name;
  const name = config ? `${config.agent} on ${environment ?? "env servers"}` : environment;
  const place = run?.name ?? servers[0].address;
  const joined = (...parts) => parts.filter(Boolean).join(" · ");
  setHeading(joined(name ?? place, part_of?.settings), joined(config && `seed ${config.seed}`, name && place));
  $("back").hidden = !part_of;
  setText($("back"), part_of ? `← The ${part_of.kind}` : "");
}

function showState() {
  if (state.overview) return showOverview(state.overview);
  showHeading(state);
  showTiles(state.tiles);
  showRun(state.run);
}

// Gives null if the viewer does not answer.
function fetchJson(route, query = {}) {
  const url = `${route}?${new URLSearchParams({ run: chosenRun, ...query })}`;
  return fetch(url, { signal: AbortSignal.timeout(REPLY_TIMEOUT_MS) }).then((reply) => reply.json()).catch(() => null);
}

async function pollState() {
  for (;;) {
    const fresh = await fetchJson("state");
    if (fresh) {
      state = fresh;
      showState();
    }
    showHealth(fresh ? currentHealth(fresh) : DISCONNECTED);
    await sleep(state?.overview ? 1000 : 500);
  }
}

async function pollFrames() {
  for (;;) {
    await new Promise(requestAnimationFrame); // a hidden tab stops here, and so costs nothing
    const pause = sleep(1000 / (state?.fps ?? 10) - 8);
    const since = lastSerial;
    const frames = tiles.size ? await fetchJson("frames", { since, focus: enlarged?.id ?? "" }) : null;
    // If lastSerial was reset during the request, drop the reply and ask for everything again.
    if (frames && lastSerial === since) showFrames(frames);
    await pause;
  }
}

window.onresize = () => state && showState();
pollState();
pollFrames();
