"use strict";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

function formatNumber(value) {
  const digits = Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return Number.isFinite(value) ? value.toLocaleString("en", digits) : "–";
}

function svgElement(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Returns about `count` evenly spaced round values that cover low to high.
function ticks(low, high, count) {
  const isFlat = high - low <= 1e-6 * Math.abs(high);
  const range = isFlat ? Math.abs(high) || 1 : high - low;
  const rough = range / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((size) => size * unit >= rough);
  const first = Math.floor(low / step);
  const last = Math.max(first + 1, Math.ceil(high / step));
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
}

// Draws [steps, value] points as a line with a shaded area below it.
function drawChart(svg, points, fromZero) {
  svg.replaceChildren();
  if (!points.length) return;
  svg.append(svgElement("g", {})); // the style sheet hides an empty svg, which then has no size
  const { width, height } = svg.getBoundingClientRect();
  const left = 42;
  const top = 8;
  const bottom = height - 20;
  const end = points.at(-1)[0];
  const values = points.map((point) => point[1]);
  const yTicks = ticks(fromZero ? 0 : Math.min(...values), Math.max(...values), height / 45);
  const x = (steps) => left + ((width - left) * steps) / end;
  const y = (value) => bottom - ((bottom - top) * (value - yTicks[0])) / (yTicks.at(-1) - yTicks[0]);
  for (const value of yTicks) {
    svg.append(
      svgElement("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      svgElement("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, compact.format(value)),
    );
  }
  for (const steps of ticks(0, end, width / 70).filter((steps) => x(steps) < width - 8)) {
    svg.append(svgElement("text", { x: x(steps), y: height - 3, "text-anchor": "middle" }, compact.format(steps)));
  }
  const line = points.map(([steps, value]) => `${x(steps)},${y(value)}`).join(" ");
  svg.append(
    svgElement("polygon", { points: `${x(points[0][0])},${bottom} ${line} ${width},${bottom}` }),
    svgElement("polyline", { points: line }),
  );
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
