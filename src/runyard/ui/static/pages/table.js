// The results of chosen runs over their seeds, as a table for a paper.

import { change } from "../lib/address.js";
import { get, orError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { setting } from "../lib/format.js";
import { tableExport } from "../parts/export.js";
import { resultTable, valueChoice } from "../parts/results.js";
import { chosenRuns, runChooser } from "../parts/run-chooser.js";
import { checkbox, picker, problem, select, toolbar } from "../parts/widgets.js";

const NONE = "none";
const MOST_BASELINES = 200;

export const title = () => "Table";
export const load = ({ query }) => orError(get("/table", { runs: chosenRuns(query) }, query));

export function render(data, { query }) {
  const unset = { metric: null, pivot: null, versus: null, at: null };
  return [
    runChooser("Table", query, data.runs, { verb: "Show", unset, other: "curves" }),
    data.error ? problem(data.error) : [controls(data, query), resultTable(data)],
  ];
}

function controls({ references, at, keys, rows, metrics, shown, settings }, query) {
  const [pivot, versus, ci] = [query.get("pivot"), query.get("versus"), query.has("ci")];
  const baselines = keys
    .filter((key) => settings.includes(key))
    .flatMap((key) => rows.map((row) => `${key}=${setting(row.settings[keys.indexOf(key)]) || "null"}`));
  const optional = (label, name, options, chosen) =>
    select(label, [...new Set([NONE, ...options, chosen ?? NONE])], chosen ?? NONE, (value) =>
      change({ versus: null, [name]: value !== NONE && value }),
    );
  return toolbar(
    valueChoice(at),
    optional("Columns by", "pivot", settings, pivot),
    optional("Baseline", "versus", [...new Set(baselines)].slice(0, MOST_BASELINES), versus),
    checkbox("Confidence intervals", ci, (on) => change({ ci: on })),
    h("span", { class: "grows" }),
    picker(`Metrics: ${shown.length} of ${metrics.length}`, metrics, shown, (metric) => change({ metric })),
    tableExport(references, { metric: shown, at, goal: query.getAll("goal"), pivot, versus, ci }),
  );
}
