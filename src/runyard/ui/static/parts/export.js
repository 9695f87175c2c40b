// Menus that save what is shown, and give the command that makes the same in a terminal.

import { h } from "../lib/dom.js";
import { commandLine } from "../lib/shell.js";
import { download, menu } from "./widgets.js";

const TABLE_FORMATS = [
  ["CSV", "csv"],
  ["Markdown", "md"],
  ["LaTeX", "tex"],
];
const FIGURE_FORMATS = [
  ["PDF", "pdf"],
  ["SVG", "svg"],
  ["PNG", "png"],
  ["Data as CSV", "csv"],
];

const option = (flag, values) =>
  [values].flat().map((value) => value != null && value !== "" && [flag, value]);

/** `references` name the runs, and the rest is as `runyard table` takes it. */
export function tableExport(references, { metric, at, goal, pivot, versus, ci }) {
  const query = { runs: references.join(","), metric, at, goal, pivot, versus, ci };
  const options = Object.entries({
    "-m": metric,
    "--at": at,
    "--goal": goal,
    "--pivot": pivot,
    "--versus": versus,
  });
  return exportMenu(
    "The table of results, with seeds averaged:",
    TABLE_FORMATS.map(([text, suffix]) => download(text, `/table.${suffix}`, query)),
    commandLine(
      "runyard",
      "table",
      references,
      options.map((pair) => option(...pair)),
      Boolean(ci) && "--ci",
    ),
    "Add --csv or --latex for those formats.",
  );
}

export function figureExport(references, { metric, x, smooth, seeds, log, span }) {
  const query = { runs: references.join(","), metric, x, smooth, seeds, log, from: span?.[0], to: span?.[1] };
  const options = [
    option("-m", metric),
    option("-x", x),
    option("--smooth", smooth),
    seeds && "--seeds",
    log && "--log",
    span && `--xlim=${span.join(":")}`,
  ];
  return exportMenu(
    "A figure with its legend, on white:",
    FIGURE_FORMATS.map(([text, suffix]) => download(text, `/curves.${suffix}`, query)),
    commandLine("runyard", "plot", references, options, "-o", "figure.pdf"),
    "It also takes a title, labels and a size.",
  );
}

function exportMenu(meaning, links, command, hint) {
  const copy = () => navigator.clipboard?.writeText(command).catch(() => {}); // it can still be selected
  return menu(
    "Export",
    h(
      "div",
      { class: "export" },
      h("p", {}, meaning),
      h("div", { class: "formats" }, links),
      h("p", {}, "The same from a terminal:"),
      h(
        "pre",
        { tabindex: 0 },
        command.split(/( )/).map((part) => (part === " " ? part : h("span", {}, part))),
      ),
      h(
        "div",
        { class: "formats" },
        h("button", { type: "button", onclick: copy }, "Copy"),
        h("span", { class: "muted" }, hint),
      ),
    ),
  );
}
