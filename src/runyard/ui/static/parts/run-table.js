// The table of runs. With `controls` it can be sorted, and its runs picked.

import { runAddress } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { alike, duration, number, setting, settingsAlike, whole } from "../lib/format.js";
import { numberCell, runLink, runStatus, status, sweepLink, table, tags, when } from "./widgets.js";

const bare = (key) => key.slice(key.indexOf(".") + 1);
const isMetric = (key) => key.startsWith("metrics.");

/** A script often prints a setting, such as its rate, as a metric too. */
export const columnNames = (keys) => (key) =>
  isMetric(key) && keys.includes(`config.${bare(key)}`) ? `${bare(key)} (logged)` : bare(key);

export function runTable({ rows, columns }, controls) {
  const isNumeric = columns.map(
    (key, place) => isMetric(key) || rows.some((row) => typeof row.cells?.[place] === "number"),
  );
  const formats = columns.map((key, place) => {
    const values = rows.map((row) => row.cells?.[place]);
    return isMetric(key) ? alike(values, number, 4) : settingsAlike(values);
  });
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
    columns.map((key, place) => heading(columnNames(columns)(key), key, isNumeric[place] && "number")),
    heading("Time", "seconds", "number"),
    hasOrigins && h("th", { scope: "col" }, "From"),
    heading("Created", "created"),
  ];
  const line = (row) =>
    h(
      "tr",
      { class: controls?.picked.includes(row.id) && "picked", id: !controls && `row-${row.id}` },
      controls && h("td", { class: "pick" }, row.cells && pickBox(`Select run ${row.id}`, [row], controls)),
      h("td", { class: "number id" }, row.id),
      row.cells ? cells(row, formats, isNumeric, hasOrigins) : damage(row, columns.length + 3 + hasOrigins),
    );
  return table("Runs", headings, rows.map(line), "runs");
}

function cells(row, formats, isNumeric, hasOrigins) {
  return [
    h(
      "td",
      { class: "name", title: [row.name, ...row.notes].join("\n") },
      h("div", {}, nameOf(row), tags(row.tags)),
    ),
    h(
      "td",
      { class: "clipped", title: row.reason },
      runStatus(row),
      row.remark && h("span", { class: "muted" }, ` ${row.remark}`),
    ),
    numberCell(row.step == null ? "" : whole(row.step)),
    row.cells.map((value, place) =>
      h(
        "td",
        { class: isNumeric[place] ? "number" : "clipped", title: setting(value) },
        formats[place](value),
      ),
    ),
    numberCell(duration(row.seconds)),
    hasOrigins &&
      h("td", { class: "origin" }, row.sweep && sweepLink(row.sweep), row.parent && forkOrigin(row)),
    h("td", { class: "muted" }, when(row.created)),
  ];
}

/** In a report, a run without details has only this row. */
const nameOf = ({ id, name }) => h("a", { href: runAddress(id) !== `#row-${id}` && runAddress(id) }, name);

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
