// A sweep's ranking beside its pictures. Without `query`, as in a report, there is nothing to adjust.

import { changed, groupAddress } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { number, setting, shortSetting, whole } from "../lib/format.js";
import { heatMap } from "./heat-map.js";
import { parallel, withinRanges } from "./parallel.js";
import { note, numberCell, numberHeading, runLink, section, statuses, table } from "./widgets.js";

const MOST_RUNS_A_ROW = 5;
const MOST_ROWS = 100;

export function sweepResults(sweep, query) {
  const fits = withinRanges(sweep, query);
  const ranked = sweep.groups.map((group, place) => ({ ...group, place: place + 1 })).filter(fits);
  const shown = query?.has("all") ? ranked : ranked.slice(0, MOST_ROWS);
  const more =
    query &&
    shown.length < ranked.length &&
    h("a", { href: changed({ all: true }) }, `Show all ${whole(ranked.length)}`);
  const lines = parallel(sweep, query);
  return h(
    "div",
    { class: "sweep" },
    h(
      "div",
      { class: "side-by-side" },
      section("Ranking", more, ranking(sweep, shown)),
      heatMap(sweep, query),
    ),
    sweep.left_out > 0 && note(`The ${whole(sweep.left_out)} worst settings are left out.`),
    lines,
  );
}

function ranking({ keys, metric }, groups) {
  const headings = [
    h("th", { class: "number narrow" }, "Rank"),
    ...keys,
    metric && numberHeading(metric),
    "Status",
    "Runs",
  ];
  const row = ({ place, settings, result, so_far: soFar, counts, runs }) =>
    h(
      "tr",
      { class: place === 1 && result && "best" },
      h("td", { class: "number id" }, result ? place : "–"),
      settings.map((value) => h("td", { class: "clipped", title: setting(value) }, shortSetting(value))),
      metric &&
        numberCell(
          result
            ? statistic(result)
            : soFar != null && h("span", { class: "muted" }, `${number(soFar)} so far`),
        ),
      h("td", {}, statuses(counts)),
      h(
        "td",
        { class: "origin" },
        runs.slice(0, MOST_RUNS_A_ROW).map((id) => runLink(id)),
        runs.length > MOST_RUNS_A_ROW &&
          h("a", { href: groupAddress(runs) }, `+${runs.length - MOST_RUNS_A_ROW}`),
      ),
    );
  return table("Ranking", headings, groups.map(row), "ranking");
}

function statistic({ mean, deviation }) {
  if (deviation == null) return number(mean);
  const decimals = /\.(\d+)$/.exec(number(mean))?.[1].length; // the mean's, so that the column lines up
  const text = decimals && deviation >= 10 ** -decimals ? deviation.toFixed(decimals) : number(deviation, 2);
  return [number(mean), h("span", { class: "muted" }, ` ± ${text}`)];
}
