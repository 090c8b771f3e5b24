
// Polls the viewer and updates the page. Strings from a server or a run are set only as text,
// never as HTML.

const $ = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const STATES_BY_TONE = {
  good: ["running", "serving", "collecting", "learning"],
  wait: ["connecting", "starting", "leaving", "private", "stopped"],
  bad: ["gone", "refused", "failed", "disconnected"],
};
const tiles = new Map();
let state = null; // the latest reply from /state
let enlarged = null; // the tile in the dialog
let lastSerial = 0; // of the newest picture shown; 0 asks for all of them again

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function setPill(node, status) {
  const tone = Object.keys(STATES_BY_TONE).find((key) => STATES_BY_TONE[key].includes(status));
  node.className = `pill ${tone ?? ""}`;
  node.textContent = status;
  return node;
}

function makeTile(id, name) {
  const image = Object.assign(new Image(), { alt: "" });
  const step = element("span", "step", "no picture yet");
  const total = element("span", "return");
  const kind = Object.assign(element("span", "kind", "observation"), { hidden: true });
  const caption = element("span", "caption", element("span", "name", name), step, total);
  const tile = { id, name, node: element("button", "tile", image, kind, caption) };
  tile.show = (frame) => {
    tile.frame = frame;
    image.src = `data:image/jpeg;base64,${frame.jpeg}`;
    kind.hidden = frame.rendered;
    step.textContent = `step ${formatNumber(frame.step)}`;
    total.textContent = `return ${formatNumber(frame.return)}`;
  };
  return tile;
}

function enlarge(tile) {
  enlarged = makeTile(tile.id, tile.name);
  if (tile.frame) enlarged.show(tile.frame);
  $("enlarged").replaceChildren(enlarged.node);
  $("enlarged").showModal();
}

function minTileWidth(count) {
  if (count > 6) return 210;
  return count > 4 ? 280 : 380;
}

function showTiles(wanted) {
  if (wanted.map((tile) => tile.id).join() === [...tiles.keys()].join()) return;
  tiles.clear();
  for (const { id, group, env } of wanted) {
    const tile = makeTile(id, `env ${env}`);
    tile.node.title = `In group ${group}. Click to enlarge.`;
    tile.node.onclick = () => enlarge(tile);
    tiles.set(id, tile);
  }
  $("grid").style.setProperty("--tile", `${minTileWidth(tiles.size)}px`);
  $("grid").replaceChildren(...[...tiles.values()].map((tile) => tile.node));
  if (enlarged && !tiles.has(enlarged.id)) $("enlarged").close();
  lastSerial = 0;
}

function showRun({ curve, episodes, restarts }) {
  // A point of the curve is [steps, seconds, return].
  const returns = curve.filter((point) => point[2] !== null).map((point) => [point[0], point[2]]);
  const speeds = stepsPerSecond(curve);
  const [steps, seconds] = curve.at(-1) ?? [];
  const clock = [seconds / 3600, (seconds / 60) % 60, seconds % 60]
    .map((part) => String(Math.floor(part || 0)).padStart(2, "0"));
  const counters = {
    Steps: formatNumber(steps),
    Episodes: formatNumber(episodes),
    Time: clock.join(":"),
    Restarts: formatNumber(restarts),
  };
  $("counters").replaceChildren(
    ...Object.entries(counters).map(([name, text]) => element("div", "", element("dt", "", name), element("dd", "", text))),
  );
  $("return").value = returns.length ? formatNumber(returns.at(-1)[1]) : "None yet";
  $("speed").value = formatNumber(speeds.at(-1)?.[1]);
  drawChart($("return-chart"), returns, false);
  drawChart($("speed-chart"), speeds, true);
}

function showProcesses(servers, ranks) {
  const lists = {
    "Env servers": servers.map((server) => [server.address, counted(server.envs, "env"), server.state]),
    Actors: ranks.flatMap((rank) => rank.actors).map((actor) => [actor.name, counted(actor.groups, "group"), actor.state]),
    Ranks: ranks.map(({ host, learning }, number) => [
      `Rank ${number} on ${host}`, `${Math.round(100 * learning)}% busy`, learning >= 0.5 ? "learning" : "waiting",
    ]),
  };
  $("processes").replaceChildren();
  for (const [heading, rows] of Object.entries(lists).filter(([, rows]) => rows.length)) {
    $("processes").append(element("h2", "", heading), ...rows.map(([name, detail, status]) =>
      element("div", "row", element("span", "", name), element("small", "", detail), setPill(element("span", ""), status)),
    ));
  }
}

function notices({ run, servers }) {
  const lines = servers.filter((server) => server.problem).map(({ address, state, problem }) =>
    state === "gone" ? `The env server at ${address} has gone. Its pictures will return when it does.` : `${address}: ${problem}`,
  );
  if (!run && servers[0].state === "idle") lines.push("No run is using this server. Pictures will appear when one does.");
  if (run?.state === "queued") lines.push("The run has not started yet.");
  if (run?.state === "failed") lines.push("The run has failed, or was killed. The logs in its folder may say why.");
  if (run?.state === "running" && !servers.length) lines.push("Its environments are inline, so there are no pictures.");
  return lines;
}

function showNotice(status, lines) {
  setPill($("state"), status);
  $("notice").textContent = lines.join("\n");
  $("notice").hidden = !lines.length;
}

function show() {
  const { run, servers } = state;
  const name = servers.find((server) => server.name)?.name;
  const place = run?.name ?? servers[0].address;
  $("title").textContent = name ?? place;
  $("subtitle").textContent = name ? place : "";
  document.title = `${name ?? place} · Rollcast`;
  showNotice((run ?? servers[0]).state, notices(state));
  showTiles(state.tiles);
  showProcesses(servers, run?.ranks ?? []);
  $("run").hidden = !run;
  if (run) showRun(run);
}

// Gives null if the viewer does not answer.
function fetchJson(url) {
  return fetch(url).then((reply) => reply.json()).catch(() => null);
}

async function pollState() {
  for (;;) {
    const fresh = await fetchJson("state");
    if (fresh) {
      state = fresh;
      show();
    } else {
      showNotice("disconnected", ["The viewer has stopped, or the tunnel to it has closed."]);
    }
    await sleep(500);
  }
}

async function pollFrames() {
  for (;;) {
    await new Promise(requestAnimationFrame); // a hidden tab stops here, and so costs nothing
    const pause = sleep(1000 / (state?.fps ?? 10) - 8);
    const since = lastSerial;
    const query = new URLSearchParams({ since, focus: enlarged?.id ?? "" });
    const frames = tiles.size ? await fetchJson(`frames?${query}`) : null;
    // If lastSerial was reset during the request, drop the reply and ask for everything again.
    if (frames && lastSerial === since) {
      for (const [id, frame] of Object.entries(frames)) {
        lastSerial = Math.max(lastSerial, frame.serial);
        const tile = enlarged?.id === id ? enlarged : tiles.get(id);
        tile?.show(frame);
      }
    }
    await pause;
  }
}

$("enlarged").onclick = () => $("enlarged").close();
$("enlarged").onclose = () => {
  enlarged = null;
  lastSerial = 0;
};
pollState();
pollFrames();
