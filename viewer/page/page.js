
// Whatever comes from a server or a run is only ever set as text.

const $ = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const some = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const TONES = {
  good: ["running", "serving", "collecting", "learning"],
  wait: ["connecting", "starting", "leaving", "private", "stopped"],
  bad: ["gone", "refused", "failed", "disconnected"],
};
const tiles = new Map();
let state = null, enlarged = null, since = 0;

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function setPill(node, word) {
  node.className = `pill ${Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? ""}`;
  node.textContent = word;
  return node;
}

function makeTile(id, name) {
  const image = Object.assign(new Image(), { alt: "" });
  const [step, total] = [element("span", "step", "no picture yet"), element("span", "return")];
  const kind = Object.assign(element("span", "kind", "observation"), { hidden: true });
  const caption = element("span", "caption", element("span", "name", name), step, total);
  const tile = { id, name, node: element("button", "tile", image, kind, caption) };
  tile.show = (frame) => {
    tile.frame = frame;
    image.src = `data:image/jpeg;base64,${frame.jpeg}`;
    kind.hidden = frame.rendered;
    step.textContent = `step ${figure(frame.step)}`;
    total.textContent = `return ${figure(frame.return)}`;
  };
  return tile;
}

function enlarge(tile) {
  enlarged = makeTile(tile.id, tile.name);
  if (tile.frame) enlarged.show(tile.frame);
  $("enlarged").replaceChildren(enlarged.node);
  $("enlarged").showModal();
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
  $("grid").style.setProperty("--tile", `${tiles.size > 6 ? 210 : tiles.size > 4 ? 280 : 380}px`);
  $("grid").replaceChildren(...[...tiles.values()].map((tile) => tile.node));
  if (enlarged && !tiles.has(enlarged.id)) $("enlarged").close();
  since = 0;
}

function showRun({ curve, episodes, restarts }) {
  const returns = curve.filter((point) => point[2] !== null).map((point) => [point[0], point[2]]);
  const pace = speeds(curve), [steps, seconds] = curve.at(-1) ?? [];
  const clock = [seconds / 3600, (seconds / 60) % 60, seconds % 60]
    .map((part) => String(Math.floor(part || 0)).padStart(2, "0"));
  const counters = { Steps: figure(steps), Episodes: figure(episodes), Time: clock.join(":"), Restarts: figure(restarts) };
  $("counters").replaceChildren(
    ...Object.entries(counters).map(([name, text]) => element("div", "", element("dt", "", name), element("dd", "", text))),
  );
  $("return").value = returns.length ? figure(returns.at(-1)[1]) : "None yet";
  $("speed").value = figure(pace.at(-1)?.[1]);
  drawChart($("return-chart"), returns, false);
  drawChart($("speed-chart"), pace, true);
}

function showProcesses(servers, ranks) {
  const lists = {
    "Env servers": servers.map((server) => [server.address, some(server.envs, "env"), server.state]),
    Actors: ranks.flatMap((rank) => rank.actors).map((actor) => [actor.name, some(actor.groups, "group"), actor.state]),
    Ranks: ranks.map(({ host, learning }, number) => [
      `Rank ${number} on ${host}`, `${Math.round(100 * learning)}% busy`, learning >= 0.5 ? "learning" : "waiting",
    ]),
  };
  $("processes").replaceChildren();
  for (const [heading, rows] of Object.entries(lists).filter(([, rows]) => rows.length)) {
    $("processes").append(element("h2", "", heading), ...rows.map(([name, detail, word]) =>
      element("div", "row", element("span", "", name), element("small", "", detail), setPill(element("span", ""), word)),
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

function showNotice(word, lines) {
  setPill($("state"), word);
  $("notice").textContent = lines.join("\n");
  $("notice").hidden = !lines.length;
}

function show() {
  const { run, servers } = state, name = servers.find((server) => server.name)?.name;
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

async function followState() {
  for (;;) {
    const fresh = await fetch("state").then((reply) => reply.json()).catch(() => null);
    if (fresh) {
      state = fresh;
      show();
    } else {
      showNotice("disconnected", ["The viewer has stopped, or the tunnel to it has closed."]);
    }
    await sleep(500);
  }
}

async function followFrames() {
  for (;;) {
    await new Promise(requestAnimationFrame); // a hidden tab stops here, and so costs nothing
    const pause = sleep(1000 / (state?.fps ?? 10) - 8), asked = since;
    const query = new URLSearchParams({ since, focus: enlarged?.id ?? "" });
    const frames = tiles.size ? await fetch(`frames?${query}`).then((reply) => reply.json()).catch(() => ({})) : {};
    for (const [id, frame] of since === asked ? Object.entries(frames) : []) {
      since = Math.max(since, frame.serial);
      (enlarged?.id === id ? enlarged : tiles.get(id))?.show(frame);
    }
    await pause;
  }
}

$("enlarged").onclick = () => $("enlarged").close();
$("enlarged").onclose = () => ([enlarged, since] = [null, 0]);
followState();
followFrames();
