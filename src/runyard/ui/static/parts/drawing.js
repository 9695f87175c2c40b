// Draws a chart of the server's as SVG. The server has thinned its lines to about a point a pixel.

import { svg } from "../lib/dom.js";
import { fitted, scale, ticks } from "../lib/scale.js";

const COLOURS = 10;
const DASHES = ["solid", "dash", "dashdot"];
const FEW_POINTS = 30;
const [TOP, RIGHT, BOTTOM] = [12, 20, 40]; // pixels
const LETTER = 6.6;
const FAR = 1e5; // browsers give up on a path with a point much further out

export const lineColour = (entry) => `color: var(--line-${entry % COLOURS})`;
export const lineDash = (entry) => DASHES[Math.floor(entry / COLOURS) % DASHES.length];

/** A trace's points as `[x, y]`, without those that a log scale has no place for. */
export const pointsOf = (trace, log) =>
  (trace?.x ?? []).map((x, place) => [x, trace.y[place]]).filter(([, y]) => !log || y > 0);

/** The axes, and the box in pixels that they span. */
export function frameOf({ chart, unit, log, span, fromZero }, width, height) {
  const traces = chart.lines
    .flatMap(({ trace, raw, trunk, band }) =>
      band ? [trace, trunk, { x: band.x, y: band.low }, { x: band.x, y: band.high }] : [trace, raw, trunk],
    )
    .filter(Boolean);
  const xs = [
    ...traces.flatMap(({ x }) => [...x.slice(0, 1), ...x.slice(-1)]),
    ...chart.lines.flatMap((line) => line.gaps),
  ];
  const x = span ? scale(...span, false) : fitted(...extent(xs), false, 0.01);
  const inView = traces.flatMap((trace) => valuesInView(pointsOf(trace, log), x));
  const [low, high] = extent(inView);
  const y = fromZero ? scale(0, 1.05 * high || 1, false) : fitted(low, high, log, 0.05);
  const yTicks = ticks(y, Math.max(3, height / 48));
  const left = 16 + LETTER * Math.max(3, ...yTicks.map(([, text]) => text.length));
  const box = { x: left, y: TOP, width: width - left - RIGHT, height: height - TOP - BOTTOM };
  const inUnits = scale(x.low / unit.size, x.high / unit.size, false);
  const xTicks = ticks(inUnits, Math.max(2, box.width / 80), { whole: unit.name === "step" });
  const near = (pixel) => Math.round(10 * Math.min(Math.max(pixel, -FAR), FAR)) / 10;
  return {
    box,
    x,
    y,
    yTicks,
    xTicks: xTicks.map(([value, text]) => [value * unit.size, text]),
    across: (value) => near(box.x + x.share(value) * box.width),
    down: (value) => near(box.y + (1 - y.share(value)) * box.height),
  };
}

function extent(values) {
  if (!values.length) return [1, 1];
  return [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
}

/** A line that crosses the view between two of its points counts with where it meets the edges. */
function valuesInView(points, { low, high }) {
  const inside = points.filter(([x]) => low <= x && x <= high).map(([, y]) => y);
  const next = points.findIndex(([x]) => x > high);
  if (inside.length > 1 || next < 1 || points[0][0] >= low) return inside;
  const meets = (edge, [x0, y0], [x1, y1]) => y0 + ((y1 - y0) * (edge - x0)) / (x1 - x0);
  const first = next - inside.length;
  return [
    ...inside,
    meets(low, points[first - 1], points[first]),
    meets(high, points[next - 1], points[next]),
  ];
}

export function drawing({ chart, unit, log }, frame, width, height) {
  const { box, across, down } = frame;
  const [right, bottom] = [box.x + box.width, box.y + box.height];
  const rule = (x1, y1, x2, y2, kind = "grid") => svg("line", { class: kind, x1, y1, x2, y2 });
  const inner = { x: box.x, y: box.y - 4, width: box.width, height: box.height + 4 };
  return svg(
    "svg",
    { width, height },
    frame.yTicks.map(([value, text]) => [
      rule(box.x, down(value), right, down(value)),
      svg("text", { class: "y-tick", x: box.x - 6, y: down(value) + 4 }, text),
    ]),
    frame.xTicks.map(([value, text]) => [
      rule(across(value), box.y, across(value), bottom),
      svg("text", { class: "x-tick", x: across(value), y: bottom + 16 }, text),
    ]),
    rule(box.x, bottom, right, bottom, "base"),
    svg("text", { class: "x-name", x: box.x + box.width / 2, y: bottom + 33 }, unit.name),
    svg(
      "svg", // which clips the lines
      { ...inner, viewBox: Object.values(inner).join(" ") },
      chart.lines.map((line) => drawnLine(line, frame, log)),
    ),
  );
}

function drawnLine({ entry, trace, raw, band, trunk, branch, gaps }, { across, down, box, y }, log) {
  const path = (kind, points) =>
    points.length > 0 &&
    svg("path", {
      class: kind,
      d: `M${points.map(([x, value]) => `${across(x)},${down(value)}`).join("L")}`,
    });
  const dot = (kind, r, [x, value]) => svg("circle", { class: kind, r, cx: across(x), cy: down(value) });
  const edge = (values) => band.x.map((x, place) => [x, log && values[place] <= 0 ? y.low : values[place]]);
  const points = pointsOf(trace, log);
  return svg(
    "g",
    { "data-entry": entry, style: lineColour(entry) },
    band ? path("band", [...edge(band.low), ...edge(band.high).reverse()]) : path("raw", pointsOf(raw, log)),
    path("trunk", pointsOf(trunk, log)),
    path(`trace ${lineDash(entry)}`, points),
    points.length < FEW_POINTS && points.map((point) => dot("point", 2.2, point)),
    branch && (!log || branch[1] > 0) && dot("branch", 4, branch),
    gaps.map((x) => svg("text", { class: "gap", x: across(x), y: box.y + 6 }, "×")),
  );
}
