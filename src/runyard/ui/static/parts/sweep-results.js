// A sweep's ranking beside its pictures. Without `query`, as in a report, there is nothing to adjust.

import { changed } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { number, setting, settingsAlike, whole } from "../lib/format.js";
import { heatMap } from "./heat-map.js";
import { parallel, withinRanges } from "./parallel.js";
import { runsCell, statistic } from "./results.js";
import { note, numberCell, numberHeading, section, statuses, table } from "./widgets.js";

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
      section(sweep.goal ? "Ranking" : "Results", more, ranking(sweep, shown), note(sentence(sweep.caption))),
      heatMap(sweep, query),
    ),
    sweep.left_out > 0 && note(`The ${whole(sweep.left_out)} last settings are left out.`),
    lines,
  );
}

const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

function ranking({ keys, metric, goal }, groups) {
  const headings = [
    h("th", { class: "number narrow" }, "Rank"),
    ...keys,
    metric && numberHeading(metric),
    "Status",
    "Runs",
  ];
  const formats = keys.map((_, key) => settingsAlike(groups.map((group) => group.settings[key])));
  const row = ({ place, settings, result, so_far: soFar, counts, runs }) =>
    h(
      "tr",
      { class: place === 1 && result && goal && "best" },
      h("td", { class: "number id" }, result && goal ? place : "–"),
      settings.map((value, key) => h("td", { class: "clipped", title: setting(value) }, formats[key](value))),
      metric &&
        numberCell(
          result
            ? statistic(result, counts)
            : soFar != null && h("span", { class: "muted" }, `${number(soFar)} so far`),
        ),
      h("td", {}, statuses(counts)),
      runsCell(runs),
    );
  return table("Ranking", headings, groups.map(row), "ranking");
}
