
// Draws the charts. All of them have the same x axis, which is steps.

const TICK_CHARACTER_PIXELS = 7;
const charts = new Map(); // by svg: what it shows, and its scales
let pointer = null; // the latest event of a pointer that is over a chart

function svgElement(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Returns about `count` evenly spaced round values that cover low to high.
function ticks(low, high, count) {
  const isFlat = high - low <= 1e-9 * Math.abs(high);
  const range = isFlat ? Math.abs(high) || 1 : high - low;
  const rough = range / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((size) => size * unit >= rough);
  const first = Math.floor(low / step);
  const last = Math.max(first + 1, Math.ceil(high / step));
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step + 0); // never -0
}

// Returns a format with enough digits to tell evenly spaced values apart, and `extra` more.
function formatFor(values, extra = 0) {
  const magnitude = (value) => Math.floor(Math.log10(value) + 1e-3);
  const largest = Math.max(...values.map(Math.abs));
  const digits = magnitude(largest) - magnitude(values[1] - values[0]) + 1 + extra;
  const isExtreme = largest >= 1e15 || largest < 1e-4;
  const notation = isExtreme ? "scientific" : digits <= 3 && !extra ? "compact" : "standard";
  const least = notation === "standard" ? magnitude(largest) + 1 : 1; // whole numbers stay whole
  return new Intl.NumberFormat("en", { notation, maximumSignificantDigits: Math.max(digits, least) }).format;
}

function eventMark({ kind }, x, top, bottom) {
  const mark = svgElement("g", { class: `mark ${toneOf(kind)}` });
  mark.append(
    svgElement("line", { x1: x, x2: x, y1: top, y2: bottom }),
    svgElement("path", { d: `M${x - 5},${top - 7}h10l-5,7z` }),
  );
  return mark;
}

// Draws lines from 0 to `end` steps. Each is {points, name, colour}, where a point is [steps, value].
function drawChart(svg, allLines, { end, marks = [], fromZero = false }) {
  const lines = allLines.filter(({ points }) => points.length);
  const { width, height } = svg.getBoundingClientRect();
  const right = width - 6;
  const top = 12;
  const bottom = height - 36;
  const values = lines.length ? lines.flatMap(({ points }) => points.map((point) => point[1])) : [0];
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  const yTicks = ticks(fromZero ? 0 : low, high, (bottom - top) / 32);
  const yLabels = yTicks.map(formatFor(yTicks));
  const left = Math.max(44, ...yLabels.map((label) => 10 + TICK_CHARACTER_PIXELS * label.length));
  const x = (steps) => left + ((right - left) * steps) / end;
  const y = (value) => bottom - ((bottom - top) * (value - yTicks[0])) / (yTicks.at(-1) - yTicks[0]);
  svg.replaceChildren();
  yTicks.forEach((value, index) => {
    svg.append(svgElement("line", { x1: left, x2: right, y1: y(value), y2: y(value) }));
    if (lines.length) svg.append(svgElement("text", { x: left - 8, y: y(value) + 4, class: "y-tick" }, yLabels[index]));
  });
  const xTicks = ticks(0, end, width / 70);
  const formatSteps = formatFor(xTicks);
  for (const steps of xTicks.filter((steps) => Number.isInteger(steps) && x(steps) < width - 12)) {
    svg.append(svgElement("text", { x: x(steps), y: bottom + 16, class: "x-tick" }, formatSteps(steps)));
  }
  svg.append(svgElement("text", { x: (left + right) / 2, y: height - 3, class: "x-label" }, "Environment steps"));
  svg.append(...marks.map((mark) => eventMark(mark, x(mark.steps), top, bottom)));
  svg.classList.toggle("crowded", marks.length > 20);
  for (const { points, colour = "inherit" } of lines) {
    const path = points.map(([steps, value]) => `${x(steps)},${y(value)}`).join(" ");
    const [lastX, lastY] = [x(points.at(-1)[0]), y(points.at(-1)[1])];
    const line = svgElement("g", { color: colour });
    if (allLines.length === 1) line.append(svgElement("polygon", { points: `${x(points[0][0])},${bottom} ${path} ${lastX},${bottom}` }));
    line.append(svgElement("polyline", { points: path }), svgElement("circle", { cx: lastX, cy: lastY, r: 3.5 }));
    svg.append(line);
  }
  charts.set(svg, { lines, marks, x, y, formatValue: formatFor(yTicks, 3) });
  if (pointer?.chart === svg) showTooltip();
}

function least(items, cost) {
  return items.reduce((best, item) => (cost(item) < cost(best) ? item : best), items[0]);
}

// Rings the point that is nearest to the pointer, and gives its value and any mark beside it.
function showTooltip() {
  const tooltip = $("tooltip");
  tooltip.hidden = true;
  document.querySelector(".pointed")?.remove();
  if (!charts.has(pointer?.chart)) return;
  const { chart, clientX, clientY } = pointer;
  const { lines, marks, x, y, formatValue } = charts.get(chart);
  const box = chart.getBoundingClientRect();
  const across = (steps) => Math.abs(box.left + x(steps) - clientX);
  const candidates = lines.map((line) => [line, least(line.points, ([steps]) => across(steps))]);
  const [line, point] = least(candidates, ([, [steps, value]]) => Math.hypot(across(steps), box.top + y(value) - clientY)) ?? [];
  const rows = line?.name ? [element("p", "", line.name)] : [];
  if (point) {
    chart.append(svgElement("ellipse", { class: "pointed", cx: x(point[0]), cy: y(point[1]), rx: 5, ry: 5 }));
    rows.push(element("p", "", element("b", "", formatValue(point[1])), ` at step ${formatNumber(point[0])}`));
  }
  const near = marks.filter(({ steps }) => across(steps) <= 5);
  if (near.length) {
    const { kind, steps, text } = least(near, (mark) => across(mark.steps));
    const others = near.reduce((total, { count }) => total + count, -1);
    const where = ` at step ${formatNumber(steps)}${others ? `, and ${others} more` : ""}: `;
    rows.push(element("p", "", pill(kind), where, text.slice(0, 200)));
  }
  tooltip.replaceChildren(...rows);
  tooltip.hidden = !rows.length;
  tooltip.style.left = `${Math.max(0, Math.min(clientX + 12, document.documentElement.clientWidth - tooltip.offsetWidth - 4))}px`;
  tooltip.style.top = `${clientY > tooltip.offsetHeight + 16 ? clientY - tooltip.offsetHeight - 12 : clientY + 20}px`;
}

for (const type of ["pointermove", "pointerdown", "scroll"]) {
  document.addEventListener(type, ({ target, clientX, clientY }) => {
    pointer = { chart: target.closest?.("svg"), clientX, clientY };
    showTooltip();
  });
}

// Returns [steps, speed] points. Each covers a second or more, since rounds come in bursts.
function stepsPerSecond(curve) {
  const points = [];
  let [stepsBefore, secondsBefore] = curve[0] ?? [];
  for (const [steps, seconds] of curve) {
    const endsShortRun = !points.length && steps === curve.at(-1)[0] && steps > stepsBefore;
    if (seconds - secondsBefore >= 1 || endsShortRun) {
      points.push([steps, (steps - stepsBefore) / (seconds - secondsBefore)]);
      stepsBefore = steps;
      secondsBefore = seconds;
    }
  }
  return points;
}
