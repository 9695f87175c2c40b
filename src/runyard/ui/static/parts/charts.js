// A legend, and a chart for each metric.

import { groupAddress } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { lineColour, lineDash } from "./drawing.js";
import "./plot.js";
import { empty, note } from "./widgets.js";

const TIME_UNITS = [
  ["days", 86400],
  ["hours", 3600],
  ["minutes", 60],
];

/** `span` is the part of x to show, `onZoom` gets a new span or null, and `actions` gives a chart's buttons. */
export function charts(curves, { log, span, onZoom, actions, fromZero, hasLegend = true }) {
  const drawn = curves.charts.filter((chart) => chart.lines.length);
  const unit = unitOf(curves);
  const used = new Set(drawn.flatMap((chart) => chart.lines.map((line) => line.entry)));
  const entries = curves.legend.map((one, entry) => used.has(entry) && legendEntry(one, entry));
  const card = (chart) =>
    h(
      "figure",
      { class: "card chart", "data-key": chart.metric },
      h(
        "figcaption",
        {},
        h("span", { class: "grows" }, chart.metric, log && leftOut(chart)),
        actions?.(chart),
      ),
      h("run-plot", {
        role: "img",
        "aria-label": `Curves of ${chart.metric}`,
        model: { chart, legend: curves.legend, unit, log, span, fromZero, onZoom },
      }),
    );
  return h(
    "div",
    { class: "curves" },
    h("div", {}, curves.notes.map(note)),
    drawn.length > 0 && hasLegend && h("ul", { class: "legend" }, entries),
    drawn.length ? h("div", { class: "charts" }, drawn.map(card)) : empty("There is no curve to draw."),
  );
}

function leftOut({ lines }) {
  const hasSome = lines.some(({ trace }) => trace.y.some((y) => y <= 0));
  return hasSome && h("small", { class: "muted" }, " without values of zero or less");
}

function unitOf({ axis, charts: all }) {
  if (axis !== "time") return { name: axis, size: 1 };
  const longest = Math.max(...all.flatMap((chart) => chart.lines.map((line) => line.trace.x.at(-1) ?? 0)));
  const [name, size] = TIME_UNITS.find((pair) => longest >= 3 * pair[1]) ?? ["seconds", 1];
  return { name, size };
}

function legendEntry({ label, runs }, entry) {
  const [light, unlight] = [
    (event) => highlight(event.target, entry),
    (event) => highlight(event.target, null),
  ];
  const title = `${label}\nRun ${runs.join(", ")}`;
  const link = {
    href: groupAddress(runs),
    title,
    onmouseenter: light,
    onfocus: light,
    onmouseleave: unlight,
    onblur: unlight,
  };
  const key = h("i", { class: lineDash(entry), style: lineColour(entry) });
  return h("li", {}, h("a", link, key, h("span", {}, label)));
}

function highlight(link, entry) {
  for (const line of link.closest(".curves").querySelectorAll("[data-entry]"))
    line.classList.toggle("dimmed", entry !== null && Number(line.dataset.entry) !== entry);
}
