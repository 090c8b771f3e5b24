"use strict";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

function figure(value) {
  const digits = Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return Number.isFinite(value) ? value.toLocaleString("en", digits) : "–";
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Round values that cover low to high.
function ticks(low, high, count) {
  const rough = (high - low > 1e-6 * Math.abs(high) ? high - low : Math.abs(high) || 1) / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((size) => size * unit >= rough);
  const first = Math.floor(low / step), last = Math.max(first + 1, Math.ceil(high / step));
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
}

function drawChart(svg, points, fromZero) {
  svg.replaceChildren(...(points.length ? [shape("g", {})] : [])); // an empty one has no size
  if (!points.length) return;
  const { width, height } = svg.getBoundingClientRect();
  const left = 42, top = 8, bottom = height - 20, end = points.at(-1)[0];
  const values = points.map((point) => point[1]);
  const rows = ticks(fromZero ? 0 : Math.min(...values), Math.max(...values), height / 45);
  const x = (steps) => left + ((width - left) * steps) / end;
  const y = (value) => bottom - ((bottom - top) * (value - rows[0])) / (rows.at(-1) - rows[0]);
  for (const value of rows) {
    svg.append(
      shape("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      shape("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, compact.format(value)),
    );
  }
  for (const steps of ticks(0, end, width / 70).filter((steps) => x(steps) < width - 8)) {
    svg.append(shape("text", { x: x(steps), y: height - 3, "text-anchor": "middle" }, compact.format(steps)));
  }
  const line = points.map(([steps, value]) => `${x(steps)},${y(value)}`).join(" ");
  svg.append(
    shape("polygon", { points: `${x(points[0][0])},${bottom} ${line} ${width},${bottom}` }),
    shape("polyline", { points: line }),
  );
}

// Each speed is over a second or more, since single rounds come in bursts.
function speeds(curve) {
  const points = [];
  let [stepsBefore, secondsBefore] = curve[0] ?? [];
  for (const [steps, seconds] of curve) {
    if (seconds - secondsBefore >= 1 || (!points.length && steps === curve.at(-1)[0] && steps > stepsBefore)) {
      points.push([steps, (steps - stepsBefore) / (seconds - secondsBefore)]);
      [stepsBefore, secondsBefore] = [steps, seconds];
    }
  }
  return points;
}
