// One sweep: its ranking, how its parameters matter, and its best curves.

import { address, change } from "../lib/address.js";
import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { curvePanel, loadCurves } from "../parts/curve-panel.js";
import { tableExport } from "../parts/export.js";
import { valueChoice } from "../parts/results.js";
import { sweepResults } from "../parts/sweep-results.js";
import { section, segments, select, statuses, toolbar, when } from "../parts/widgets.js";

const MOST_CURVES = 10;

export const title = ({ sweep }) => `s${sweep.id} ${sweep.name}`;

export async function load({ id, query }) {
  const sweep = await get(`/sweeps/${id}`, {
    metric: query.get("by"),
    goal: query.get("goal"),
    at: query.get("at"),
  });
  const runs = sweep.groups.slice(0, MOST_CURVES).flatMap((group) => group.runs);
  runs.sort((a, b) => a - b); // so that a line keeps its colour as the ranking changes
  const metric = query.has("metric")
    ? query.getAll("metric")
    : [...new Set([sweep.metric, ...sweep.metrics])].slice(0, 2);
  return {
    sweep,
    curves: await loadCurves(runs.join(","), query, { metric, seeds: !query.has("apart") }),
    live: sweep.live,
  };
}

export function render({ sweep, curves }, { query }) {
  const goals = [
    ["lowest", sweep.goal === "minimize", { goal: "minimize" }],
    ["highest", sweep.goal === "maximize", { goal: "maximize" }],
  ];
  const metrics = [...new Set([sweep.metric, ...sweep.metrics])];
  const seeds = { seeds: !query.has("apart"), setSeeds: (on) => change({ apart: !on }) };
  const goal = query.has("goal") ? `${sweep.metric}=${sweep.goal}` : null;
  const asTable = { metric: sweep.metric, at: sweep.at, goal };
  return [
    h(
      "div",
      { class: "title" },
      h("h1", {}, h("span", { class: "id" }, `s${sweep.id}`), " ", sweep.name),
      statuses(sweep.counts),
      h("span", { class: "grows" }),
      sweep.metric &&
        toolbar(
          select("Rank by", metrics, sweep.metric, (by) => change({ by, goal: null, at: null, range: null })),
          segments("Best is", goals),
          sweep.goal && valueChoice(sweep.at),
          tableExport([`s${sweep.id}`], asTable),
        ),
    ),
    h(
      "p",
      { class: "subtitle" },
      `${sweep.method} over ${sweep.parameters.join(", ")} · `,
      when(sweep.created),
      " · ",
      h("a", { href: address("/", { q: `s${sweep.id}` }) }, "its runs"),
      " · ",
      h("a", { href: address("/table", { runs: `s${sweep.id}`, ...asTable }) }, "as a table"),
    ),
    sweepResults(sweep, query),
    section(
      sweep.groups.length > MOST_CURVES
        ? `Curves of the ${sweep.goal ? "best" : "first"} ${MOST_CURVES}`
        : "Curves",
      null,
      curvePanel(curves, query, seeds),
    ),
  ];
}
