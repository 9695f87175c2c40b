// The table of runs. With `controls` it can be sorted, and its runs picked.

import { h } from "../lib/dom.js";
import { duration, number, setting, shortSetting, whole } from "../lib/format.js";
import { numberCell, runLink, status, sweepLink, table, tags, when } from "./widgets.js";

export const columnName = (key) => key.slice(key.indexOf(".") + 1);
const isMetric = (key) => key.startsWith("metrics.");

export function runTable({ rows, columns }, controls) {
  const isNumeric = columns.map(
    (key, place) => isMetric(key) || rows.some((row) => typeof row.cells?.[place] === "number"),
  );
  const hasOrigins = rows.some((row) => row.sweep || row.parent);
  const heading = (text, key, kind) => sortable(text, key, kind, controls);
  const headings = [
    controls &&
      h(
        "th",
        { class: "pick" },
        pickBox(
          "Select all on this page",
          rows.filter((row) => row.cells),
          controls,
        ),
      ),
    heading("Run", "id", "number narrow"),
    heading("Name", "name"),
    heading("Status", "status"),
    heading("Step", "metrics.step", "number"),
    columns.map((key, place) => heading(columnName(key), key, isNumeric[place] && "number")),
    heading("Time", "seconds", "number"),
    hasOrigins && h("th", { scope: "col" }, "From"),
    heading("Created", "created"),
  ];
  const line = (row) =>
    h(
      "tr",
      { class: controls?.picked.includes(row.id) && "picked" },
      controls && h("td", { class: "pick" }, row.cells && pickBox(`Select run ${row.id}`, [row], controls)),
      h("td", { class: "number id" }, row.id),
      row.cells ? cells(row, columns, isNumeric, hasOrigins) : damage(row, columns.length + 3 + hasOrigins),
    );
  return table("Runs", headings, rows.map(line), "runs");
}

function cells(row, columns, isNumeric, hasOrigins) {
  return [
    h(
      "td",
      { class: "name", title: [row.name, ...row.notes].join("\n") },
      runLink(row.id, row.name),
      tags(row.tags),
    ),
    h(
      "td",
      { class: "clipped", title: row.reason },
      status(row.status),
      row.remark && h("span", { class: "muted" }, ` ${row.remark}`),
    ),
    numberCell(row.step == null ? "" : whole(row.step)),
    row.cells.map((value, place) =>
      h(
        "td",
        { class: isNumeric[place] ? "number" : "clipped", title: setting(value) },
        isMetric(columns[place]) ? number(value) : shortSetting(value),
      ),
    ),
    numberCell(duration(row.seconds)),
    hasOrigins &&
      h("td", { class: "origin" }, row.sweep && sweepLink(row.sweep), row.parent && forkOrigin(row)),
    h("td", { class: "muted" }, when(row.created)),
  ];
}

function forkOrigin({ parent, parent_step: step }) {
  return runLink(parent, step == null ? `run ${parent}` : `run ${parent} at ${whole(step)}`);
}

function damage(row, span) {
  const reason = h("td", { class: "muted wraps", colspan: span }, row.reason);
  return [h("td", { class: "muted" }, "Cannot be read"), h("td", {}, status(row.status)), reason];
}

function sortable(text, key, kind, controls) {
  const order = controls?.sort === key && (controls.descending ? "descending" : "ascending");
  const content = controls ? h("a", { href: controls.sortAddress(key) }, text) : text;
  return h("th", { scope: "col", class: kind, "aria-sort": order }, content);
}

function pickBox(label, rows, { picked, pick }) {
  const ids = rows.map((row) => row.id);
  const others = picked.filter((id) => !ids.includes(id));
  return h("input", {
    type: "checkbox",
    "aria-label": label,
    checked: ids.length > 0 && ids.every((id) => picked.includes(id)),
    onchange: (event) => pick(event.target.checked ? [...others, ...ids] : others),
  });
}
