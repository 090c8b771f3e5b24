
// The grid of environments, and the dialog that enlarges one.

const NUMBERS_IN_GRID = 24;
let tiles = new Map();
let enlarged = null; // the tile in the dialog
let lastSerial = 0; // of the newest picture shown; 0 asks for all of them again

// Returns up to `most` cells for an observation's [label, value] pairs, of `count` in all.
function numberCells({ values, count }, most) {
  const shown = values.slice(0, count > most ? most - 1 : most);
  const cells = shown.map(([label, value]) => element("span", "", element("small", "", label), element("b", "", value)));
  if (shown.length < count) cells.push(element("span", "", element("small", "", `+${count - shown.length} more`)));
  return cells;
}

function makeTile(id, name, tag, mostNumbers) {
  const image = Object.assign(new Image(), { alt: "" });
  const numbers = Object.assign(element("span", "numbers"), { hidden: true });
  const step = element("span", "step", "no picture yet");
  const total = element("span", "return");
  const kind = Object.assign(element("span", "kind", "observation"), { hidden: true });
  const warning = element("span", "unanswered");
  const caption = element("span", "caption", element("span", "name", name), step, total);
  const tile = { id, name, node: element(tag, "tile", element("span", "picture", image, numbers, kind, warning), caption) };
  tile.show = (frame) => {
    tile.frame = frame;
    image.hidden = Boolean(frame.numbers);
    numbers.hidden = !frame.numbers;
    if (frame.numbers) {
      numbers.classList.toggle("named", frame.numbers.values.some(([label]) => label.length > 3));
      numbers.replaceChildren(...numberCells(frame.numbers, mostNumbers));
    } else {
      image.src = `data:image/jpeg;base64,${frame.jpeg}`;
    }
    kind.hidden = frame.rendered || image.hidden;
    step.textContent = `step ${formatNumber(frame.step)}`;
    total.textContent = `return ${formatNumber(frame.return)}`;
  };
  tile.warn = (seconds) => setText(warning, seconds ? `No answer for ${Math.round(seconds)} s` : "");
  return tile;
}

function enlarge(tile) {
  enlarged = makeTile(tile.id, tile.name, "div", Infinity);
  if (tile.frame) enlarged.show(tile.frame);
  $("enlarged-tile").replaceChildren(enlarged.node);
  $("enlarged").showModal();
}

function makeGridTile({ id, group, env }) {
  const tile = makeTile(id, `env ${env}`, "button", NUMBERS_IN_GRID);
  tile.node.title = `In group ${group}. Click to enlarge.`;
  tile.node.onclick = () => enlarge(tile);
  return tile;
}

function minTileWidth(count) {
  if (count > 6) return 200;
  return count > 4 ? 280 : 380;
}

function showTiles(wanted) {
  if (wanted.map((tile) => tile.id).join() !== [...tiles.keys()].join()) {
    tiles = new Map(wanted.map((tile) => [tile.id, tiles.get(tile.id) ?? makeGridTile(tile)]));
    $("grid").style.setProperty("--tile", `${minTileWidth(tiles.size)}px`);
    $("grid").replaceChildren(...[...tiles.values()].map((tile) => tile.node));
    if (enlarged && !tiles.has(enlarged.id)) $("enlarged").close();
    lastSerial = 0;
  }
  for (const { id, unanswered_s } of wanted) {
    tiles.get(id).warn(unanswered_s);
    if (enlarged?.id === id) enlarged.warn(unanswered_s);
  }
}

// Shows a reply from /frames.
function showFrames(frames) {
  for (const [id, frame] of Object.entries(frames)) {
    lastSerial = Math.max(lastSerial, frame.serial);
    const tile = enlarged?.id === id ? enlarged : tiles.get(id);
    tile?.show(frame);
  }
}

$("enlarged").onclick = () => $("enlarged").close(); // on its button, its picture or the backdrop
$("enlarged").onclose = () => {
  enlarged = null;
  lastSerial = 0;
};
