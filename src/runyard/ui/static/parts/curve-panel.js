// Charts with their controls, all of which live in the address.

import { change, changeSoon, changed } from "../lib/address.js";
import { get, orError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { charts } from "./charts.js";
import { loadPlotly } from "./plot.js";
import { checkbox, picker, problem, segments, toolbar } from "./widgets.js";

const UNZOOMED = { from: null, to: null };

export function loadCurves(runs, query, more = {}) {
  const asked = Object.fromEntries(
    ["metric", "x", "smooth", "seeds", "from", "to"].map((name) => [name, query.getAll(name)]),
  );
  const answer = orError(get("/curves", { runs, ...asked, ...more }));
  loadPlotly(); // while the server reads
  return answer;
}

export function curvePanel(
  curves,
  query,
  { seeds = query.has("seeds"), setSeeds = (on) => change({ seeds: on }) } = {},
) {
  if (curves.error) return problem(curves.error);
  const axis = query.get("x") ?? "step";
  const axes = ["step", "time", "tokens"].map((name) => [
    name,
    name === axis,
    { x: name !== "step" && name, ...UNZOOMED },
  ]);
  const metrics = query.has("metric") ? query.getAll("metric") : curves.charts.map((chart) => chart.metric);
  const span =
    query.has("from") && query.has("to") ? [Number(query.get("from")), Number(query.get("to"))] : null;
  const onZoom = (range) => change(range ? { from: rounded(range[0]), to: rounded(range[1]) } : UNZOOMED);
  return h(
    "div",
    {},
    curves.metrics.length > 0 &&
      toolbar(
        segments("Horizontal axis", axes),
        smoothing(Number(query.get("smooth")) || 0),
        checkbox("Log scale", query.has("log"), (on) => change({ log: on })),
        curves.has_seeds && checkbox("Mean over seeds", seeds, setSeeds),
        h("span", { class: "grows" }),
        span && h("a", { class: "button", href: changed(UNZOOMED) }, "Reset zoom"),
        picker(`Metrics: ${metrics.length} of ${curves.metrics.length}`, curves.metrics, metrics, (metric) =>
          change({ metric }),
        ),
      ),
    charts(curves, { log: query.has("log"), span, onZoom }),
  );
}

const rounded = (x) => Number(x.toPrecision(9));

function smoothing(share) {
  const oninput = (event) => changeSoon({ smooth: Number(event.target.value) || null });
  return h(
    "label",
    { class: "field", title: "A moving average over this share of each curve" },
    h("span", {}, "Smoothing"),
    h("input", {
      type: "range",
      "aria-label": "Smoothing",
      min: 0,
      max: 0.3,
      step: 0.01,
      value: share,
      oninput,
    }),
    h("output", {}, `${Math.round(share * 100)}%`),
  );
}
