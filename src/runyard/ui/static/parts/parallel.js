// Parallel coordinates of a sweep's settings and results.

import { change, changed, groupAddress } from "../lib/address.js";
import { h, svg } from "../lib/dom.js";
import { alike, distinct, number, settingsAlike, shortSetting } from "../lib/format.js";
import { scale, ticks } from "../lib/scale.js";
import { goodness, heat } from "./heat.js";
import { section } from "./widgets.js";

const [TOP, HEIGHT, BOTTOM] = [44, 230, 22]; // pixels; across, everything is a percentage
const MOST_TICKS = 9;
const LONGEST_LABEL = 22;

const scored = (sweep) => sweep.groups.filter((group) => group.result);
const valuesOf = (group) => [...group.settings, group.result?.mean];
const pixel = (share) => TOP + (1 - share) * HEIGHT;
const clipped = (text) => (text.length > LONGEST_LABEL ? `…${text.slice(1 - LONGEST_LABEL)}` : text);

/** A range is `AXIS:LOW:HIGH`, with the ends as shares of the axis. */
const rangesIn = (query) => (query?.getAll("range") ?? []).map((text) => text.split(":").map(Number));

/** A test for the groups that pass through every range that has been dragged out. */
export function withinRanges(sweep, query) {
  const axes = axesOf(sweep);
  const ranges = rangesIn(query).filter(([place]) => axes[place]);
  return (group) =>
    ranges.every(([place, low, high]) => {
      const share = group.result ? axes[place].share(valuesOf(group)[place]) : NaN;
      return low <= share && share <= high;
    });
}

export function parallel(sweep, query) {
  if (scored(sweep).length < 2 || !sweep.keys.length) return null;
  const [axes, fits, share] = [axesOf(sweep), withinRanges(sweep, query), goodness(sweep)];
  const across = (place) => `${(100 * place) / (axes.length - 1)}%`;
  const line = (group) => {
    const values = valuesOf(group);
    const ys = values.map((value, place) => pixel(axes[place].share(value)));
    const text = axes.map((axis, place) => `${axis.name} = ${shortSetting(values[place])}`).join("\n");
    return svg(
      "a",
      {
        href: groupAddress(group.runs),
        class: fits(group) ? "trial" : "trial dimmed",
        tabindex: -1,
        style: `stroke: ${heat(0.2 + 0.8 * share(group))}`,
      },
      svg("title", {}, `Run ${group.runs.join(", ")}\n${text}`),
      ys
        .slice(1)
        .map((y, place) => svg("line", { x1: across(place), y1: ys[place], x2: across(place + 1), y2: y })),
    );
  };
  const hint = query?.has("range")
    ? h("a", { href: changed({ range: null }) }, "Clear the ranges")
    : query && h("span", { class: "muted" }, "Drag along an axis to filter the ranking");
  const picture = svg(
    "svg",
    {
      height: TOP + HEIGHT + BOTTOM,
      style: `min-width: ${(axes.length - 1) * 115}px`,
      role: "img",
      "aria-label": "Parallel coordinates",
    },
    svg("g", {}, scored(sweep).reverse().map(line)),
    axes.map((axis, place) =>
      svg(
        "svg",
        { x: across(place), class: "axis" },
        drawnAxis(axis, place, place === axes.length - 1, query),
      ),
    ),
  );
  return section("Parallel coordinates", hint, h("div", { class: "card scroller parallel" }, picture));
}

function axesOf(sweep) {
  const rows = scored(sweep).map(valuesOf);
  const names = rows.length ? [...sweep.keys, sweep.metric] : [];
  return names.map((name, place) => ({
    name,
    ...axisOf(
      distinct(rows.map((row) => row[place])),
      place === names.length - 1,
      sweep.log_keys.includes(name),
    ),
  }));
}

/** A few settings are spaced evenly. Numbers get a log scale if they were drawn from one, or crowd the low end. */
function axisOf(values, isMetric, isDrawnByLog) {
  const isNumeric = values.every((value) => typeof value === "number");
  if (!isNumeric || values.length === 1 || (!isMetric && !isDrawnByLog && values.length <= MOST_TICKS)) {
    const places = new Map(values.map((value, place) => [JSON.stringify(value), place]));
    const share = (value) =>
      values.length > 1 ? places.get(JSON.stringify(value)) / (values.length - 1) : 0.5;
    const every = Math.ceil(values.length / (2 * MOST_TICKS));
    const text = settingsAlike(values);
    return {
      share,
      marks: values.filter((_, place) => place % every === 0).map((value) => [share(value), text(value)]),
    };
  }
  const [least, middle, most] = [values[0], values[values.length >> 1], values.at(-1)];
  const axis = scale(least, most, least > 0 && (isDrawnByLog || (most >= 30 * least && middle <= most / 4)));
  const isClear = ([value]) => Math.abs(axis.share(value) - 0.5) < 0.43;
  const inner = ticks(axis, 5).filter(isClear);
  const text = alike([least, most], (value) => number(value, isMetric ? 4 : 3), 3);
  const marks = [
    [least, text(least)],
    ...inner.map(([value, own]) => [value, least < 1e-3 ? text(value) : own]),
    [most, text(most)],
  ];
  return { share: axis.share, marks: marks.map(([value, label]) => [axis.share(value), label]) };
}

function drawnAxis({ name, marks }, place, isLast, query) {
  const [, low = 0, high = 0] = rangesIn(query).find((range) => range[0] === place) ?? [];
  const side = isLast ? { x: 9, "text-anchor": "start" } : { x: -9, "text-anchor": "end" };
  return [
    svg("text", { class: "name", y: TOP - 20, "text-anchor": "middle" }, clipped(name)),
    svg("line", { y1: TOP, y2: TOP + HEIGHT }),
    marks.map(([share, text]) => [
      svg("line", { x1: -3, x2: 3, y1: pixel(share), y2: pixel(share) }),
      svg("text", { ...side, y: pixel(share) + 4 }, clipped(text)),
    ]),
    svg("rect", {
      class: "range",
      x: -6,
      width: 12,
      y: pixel(high),
      height: Math.max(0, high - low) * HEIGHT,
    }),
    query &&
      svg("rect", {
        class: "grip",
        x: -12,
        width: 24,
        y: TOP - 10,
        height: HEIGHT + 20,
        onpointerdown: (event) => drag(event, place, query),
      }),
  ];
}

function drag(down, place, query) {
  const grip = down.target;
  const shareAt = (event) =>
    Number((1 - (event.clientY - grip.getBoundingClientRect().top - 10) / HEIGHT).toFixed(3));
  const ends = (event) => [shareAt(down), shareAt(event)].sort((a, b) => a - b);
  const dragging = new AbortController();
  const listen = (kind, handle) => grip.addEventListener(kind, handle, { signal: dragging.signal });
  grip.setPointerCapture(down.pointerId);
  listen("pointermove", (event) => {
    const [low, high] = ends(event);
    grip.previousSibling.setAttribute("y", pixel(high));
    grip.previousSibling.setAttribute("height", (high - low) * HEIGHT);
  });
  listen("lostpointercapture", () => dragging.abort());
  listen("pointerup", (event) => {
    const [low, high] = ends(event);
    const kept = rangesIn(query).filter((range) => range[0] !== place);
    const ranges = high - low > 0.02 ? [...kept, [place, low, high]] : kept; // a click clears this axis
    change({ range: ranges.map((range) => range.join(":")) });
  });
}
