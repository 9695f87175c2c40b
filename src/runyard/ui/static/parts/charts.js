// A legend, and a chart for each metric.

import { groupAddress } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { figure, lineColour, lineDash } from "./figure.js";
import "./plot.js";
import { empty, note } from "./widgets.js";

const TIME_UNITS = [
  ["days", 86400],
  ["hours", 3600],
  ["minutes", 60],
];

/** `view` may give `log`, the `span` of x to show, and `onZoom`, which gets a new span or null. */
export function charts(curves, view) {
  const drawn = curves.charts.filter((chart) => chart.lines.length);
  const unit = unitOf(curves);
  const onZoom = (range) => view.onZoom?.(range?.map((x) => x * unit.size));
  const used = new Set(drawn.flatMap((chart) => chart.lines.map((line) => line.entry)));
  const entries = curves.legend.map((one, entry) => used.has(entry) && legendEntry(one, entry));
  const card = (chart) =>
    h(
      "figure",
      { class: "card chart", "data-key": chart.metric },
      h("figcaption", {}, chart.metric),
      h("run-plot", {
        role: "img",
        "aria-label": `Curves of ${chart.metric}`,
        model: { figure: figure(chart, curves.legend, unit, view), onZoom },
      }),
    );
  return h(
    "div",
    { class: "curves" },
    h("div", {}, curves.notes.map(note)),
    drawn.length > 0 && curves.legend.length > 1 && h("ul", { class: "legend" }, entries),
    drawn.length ? h("div", { class: "charts" }, drawn.map(card)) : empty("There is no curve to draw."),
  );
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
  const key = h("i", { class: lineDash(entry), style: `color: var(--${lineColour(entry)})` });
  return h("li", {}, h("a", link, key, h("span", {}, label)));
}

/** Plotly gives each trace a class made of its `uid`. */
function highlight(link, entry) {
  for (const trace of link.closest(".curves").querySelectorAll(".scatterlayer .trace")) {
    trace.classList.toggle(
      "dimmed",
      entry !== null && !trace.getAttribute("class").includes(`trace-${entry}-`),
    );
  }
}
