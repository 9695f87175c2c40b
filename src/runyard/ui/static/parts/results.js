// A table of results over seeds, as `runyard table` prints it.

import { groupAddress } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { number, setting, settingsAlike } from "../lib/format.js";
import { note, numberCell, numberHeading, runLink, segments, statuses, table } from "./widgets.js";

const MOST_RUNS_A_ROW = 5;

export function resultTable({
  keys,
  pivot,
  columns,
  rows,
  caption,
  notes,
  shown,
  has_baseline: hasBaseline,
}) {
  const formats = keys.map((_, key) => settingsAlike(rows.map((row) => row.settings[key])));
  const name = ({ metric, pivot: value }) =>
    pivot ? `${setting(value) || "–"}${shown.length > 1 ? ` ${metric}` : ""}` : metric;
  const headings = [
    ...keys,
    columns.map((column) => [numberHeading(name(column)), hasBaseline && numberHeading("difference")]),
    "Status",
    "Runs",
  ];
  const cells = ({ result, is_best: isBest, runs, counts, comparison }) => [
    h(
      "td",
      { class: isBest ? "number top-result" : "number", title: runs.length > 0 && `Run ${runs.join(", ")}` },
      result ? statistic(result, counts) : "–",
      pivot && h("small", {}, statuses({ ...counts, done: 0 })), // a row's own count would not say in which cell
    ),
    hasBaseline && numberCell(comparison ? difference(comparison) : "–"),
  ];
  const row = ({ settings, cells: own, counts, runs }) =>
    h(
      "tr",
      {},
      settings.map((value, key) =>
        h("td", { class: "clipped", title: setting(value) }, formats[key](value) || "–"),
      ),
      own.map(cells),
      h("td", {}, statuses(counts)),
      runsCell(runs),
    );
  return [table("Results", headings, rows.map(row), "results"), note(caption), h("div", {}, notes.map(note))];
}

/** With its count, if that is not the number of runs that are done. */
export function statistic(result, counts) {
  const isOther = counts?.done && result.runs !== counts.done;
  return [meanAndSpread(result), isOther ? h("span", { class: "muted" }, ` (n=${result.runs})`) : null];
}

function meanAndSpread({ mean, deviation }) {
  if (deviation == null) return number(mean);
  const decimals = /\.(\d+)$/.exec(number(mean))?.[1].length; // the mean's, so that the column lines up
  const text = decimals && deviation >= 10 ** -decimals ? deviation.toFixed(decimals) : number(deviation, 2);
  return [number(mean), h("span", { class: "muted" }, ` ± ${text}`)];
}

function difference({ difference: size, low, high, p, test }) {
  const interval = low == null ? "" : ` [${number(low, 3)}, ${number(high, 3)}]`;
  const chance = p == null ? "" : p < 0.001 ? ", p<0.001" : `, p=${p.toFixed(3)}`;
  return [
    `${size > 0 ? "+" : ""}${number(size, 3)}`,
    h("span", { class: "muted" }, interval, chance, test === "welch" && " (unpaired)"),
  ];
}

export function runsCell(runs) {
  return h(
    "td",
    { class: "origin" },
    runs.slice(0, MOST_RUNS_A_ROW).map((id) => runLink(id)),
    runs.length > MOST_RUNS_A_ROW &&
      h("a", { href: groupAddress(runs) }, `+${runs.length - MOST_RUNS_A_ROW}`),
  );
}

/** `at` is what the server took: last, or best:METRIC. */
export const valueChoice = (at) =>
  segments("Values", [
    ["last values", at === "last", { at: "last" }],
    ["at the best step", at !== "last", { at: "best" }],
  ]);
