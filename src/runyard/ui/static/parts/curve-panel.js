// Charts with their controls, all of which live in the address.

import { change, changeSoon, changed } from "../lib/address.js";
import { get, orError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { asReferences } from "../lib/shell.js";
import { charts } from "./charts.js";
import { figureExport } from "./export.js";
import { checkbox, picker, problem, segments, toolbar } from "./widgets.js";

const UNZOOMED = { from: null, to: null };

export function loadCurves(runs, query, more = {}) {
  const asked = Object.fromEntries(
    ["metric", "x", "smooth", "seeds", "from", "to"].map((name) => [name, query.getAll(name)]),
  );
  return orError(get("/curves", { runs, ...asked, ...more }));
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
  const ends = ["from", "to"].map((name) => parseFloat(query.get(name)));
  const span = ends.every(Number.isFinite) && ends[0] < ends[1] ? ends : null;
  const onZoom = (range) => change(range ? { from: rounded(range[0]), to: rounded(range[1]) } : UNZOOMED);
  const [log, smooth] = [query.has("log"), Number(query.get("smooth")) || null];
  const references = asReferences(curves.legend.flatMap((entry) => entry.runs));
  const exported = (metric) =>
    figureExport(references, {
      metric,
      x: query.get("x"),
      smooth,
      seeds: seeds && curves.has_seeds,
      log,
      span,
    });
  const drawn = curves.charts.filter((chart) => chart.lines.length).map((chart) => chart.metric);
  return h(
    "div",
    {},
    curves.metrics.length > 0 &&
      toolbar(
        segments("Horizontal axis", axes),
        smoothing(smooth ?? 0),
        checkbox("Log scale", log, (on) => change({ log: on })),
        curves.has_seeds && checkbox("Mean over seeds", seeds, setSeeds),
        h("span", { class: "grows" }),
        span && h("a", { class: "button", href: changed(UNZOOMED) }, "Reset zoom"),
        picker(`Metrics: ${metrics.length} of ${curves.metrics.length}`, curves.metrics, metrics, (metric) =>
          change({ metric }),
        ),
        drawn.length > 1 && exported(drawn),
      ),
    charts(curves, { log, span, onZoom, actions: (chart) => exported(chart.metric) }),
  );
}

const rounded = (x) => Number(x.toPrecision(9));

function smoothing(share) {
  const oninput = (event) => changeSoon({ smooth: Number(event.target.value) || null });
  return h(
    "label",
    { class: "field", title: "The window, as a share of each curve" },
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
