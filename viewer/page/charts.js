
// Draws the charts. All of them have the same x axis, which is steps.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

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

// Returns a dashed line at an event's steps, with the event's text as its tooltip.
function eventMark({ kind, text }, x, top, bottom) {
  const mark = svgElement("g", { class: `mark ${toneOf(kind)}` });
  mark.append(
    svgElement("title", {}, headlineOf(text)),
    svgElement("line", { x1: x, x2: x, y1: top, y2: bottom }),
    svgElement("path", { d: `M${x - 5},${top - 7}h10l-5,7z` }),
  );
  return mark;
}

// Draws [steps, value] points from 0 to `end` steps, as a line that ends in a dot.
function drawChart(svg, points, { end, events, fromZero }) {
  svg.replaceChildren();
  const { width, height } = svg.getBoundingClientRect();
  const left = 44;
  const right = width - 6;
  const top = 12;
  const bottom = height - 36;
  const values = points.length ? points.map((point) => point[1]) : [0];
  const yTicks = ticks(fromZero ? 0 : Math.min(...values), Math.max(...values), (bottom - top) / 32);
  const x = (steps) => left + ((right - left) * steps) / end;
  const y = (value) => bottom - ((bottom - top) * (value - yTicks[0])) / (yTicks.at(-1) - yTicks[0]);
  for (const value of yTicks) {
    svg.append(svgElement("line", { x1: left, x2: right, y1: y(value), y2: y(value) }));
    if (points.length) svg.append(svgElement("text", { x: left - 8, y: y(value) + 4, class: "y-tick" }, compact.format(value)));
  }
  for (const steps of ticks(0, end, width / 70).filter((steps) => Number.isInteger(steps) && x(steps) < width - 12)) {
    svg.append(svgElement("text", { x: x(steps), y: bottom + 16, class: "x-tick" }, compact.format(steps)));
  }
  svg.append(svgElement("text", { x: (left + right) / 2, y: height - 3, class: "x-label" }, "Environment steps"));
  svg.append(...events.filter(({ steps }) => steps <= end).map((event) => eventMark(event, x(event.steps), top, bottom)));
  if (!points.length) return;
  const line = points.map(([steps, value]) => `${x(steps)},${y(value)}`).join(" ");
  const [lastSteps, lastValue] = points.at(-1);
  svg.append(
    svgElement("polygon", { points: `${x(points[0][0])},${bottom} ${line} ${x(lastSteps)},${bottom}` }),
    svgElement("polyline", { points: line }),
    svgElement("circle", { cx: x(lastSteps), cy: y(lastValue), r: 3.5 }),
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
