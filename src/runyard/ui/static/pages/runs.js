// All runs: filter, sort, and pick some to draw or compare.

import { address, change, changeSoon, changed } from "../lib/address.js";
import { get, orError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, whole } from "../lib/format.js";
import { asReferences } from "../lib/shell.js";
import { tableExport } from "../parts/export.js";
import { valueChoice } from "../parts/results.js";
import { columnNames, runTable } from "../parts/run-table.js";
import { empty, inOrder, pager, picker, problem, status, toolbar } from "../parts/widgets.js";

export const title = () => "Runs";
export const load = ({ query }) => orError(get("/runs", { pick: null }, query));

export function render(data, { query }) {
  if (data.total === 0) {
    return empty(
      "There are no runs here yet. They appear as soon as they start. Try:",
      h("code", {}, "runyard demo"),
    );
  }
  const picked = (query.get("pick") ?? "").split(",").filter(Boolean).map(Number);
  const setColumns = (keys) => change({ column: keys?.length === 0 ? "" : keys }, { replace: true });
  const columns = query.has("column") ? query.getAll("column").filter(Boolean) : data.columns;
  const references = picked.length ? asReferences(picked.toSorted((a, b) => a - b)) : data.references;
  const asTable = {
    metric: Object.keys(data.goals ?? {}).map((key) => key.replace("metrics.", "")),
    at: data.at,
  };
  const tableAddress = address("/table", { runs: references?.join(","), ...asTable });
  return [
    h("h1", { class: "unseen" }, "Runs"),
    toolbar(
      h("input", {
        type: "search",
        class: "grows",
        "aria-label": "Filter",
        placeholder: "Filter by name, tag, s2, 3,7-9 or valid/loss<2",
        spellcheck: "false",
        value: query.get("q") ?? "",
        oninput: (event) => changeSoon({ q: event.target.value || null, page: null }),
      }),
      data.counts && statusFilter(data.counts, query.get("status")),
      valueChoice(data.at ?? query.get("at") ?? "last"),
      data.choices && picker("Columns", data.choices, columns, setColumns, columnNames(data.choices)),
      references?.length > 0 && tableExport(references, asTable),
    ),
    data.error && problem(data.error),
    data.matching === 0 && empty("No run matches.", h("a", { href: "/" }, "Show all")),
    data.matching > 0 && runTable(data, controls(query, picked, data.goals)),
    data.matching > 0 &&
      h(
        "div",
        { class: "footer" },
        actions(data, picked, tableAddress),
        toolbar(h("span", { class: "muted" }, data.taken), pager(data, "run")),
      ),
  ];
}

function controls(query, picked, goals) {
  const sort = query.get("sort") ?? "id";
  const descending = query.has("order") ? query.get("order") === "desc" : !query.has("sort");
  return {
    sort,
    descending,
    picked,
    sortAddress: (key) => {
      const isDescending = key === sort ? !descending : goals[key] === "maximize"; // the best first
      return changed({ sort: key, order: isDescending && "desc", page: null });
    },
    pick: (ids) => change({ pick: ids.join(",") || null }, { replace: true }),
  };
}

function statusFilter(counts, chosen) {
  const chip = (name, ...content) =>
    h("a", { href: changed({ status: name, page: null }), "aria-current": `${name === chosen}` }, content);
  const amount = (n) => h("span", { class: "muted" }, whole(n));
  return h(
    "div",
    { class: "chips", role: "group", "aria-label": "Status" },
    chip(null, "all ", amount(Object.values(counts).reduce((sum, n) => sum + n, 0))),
    inOrder(counts).map(([name, n]) => chip(name, status(name), " ", amount(n))),
  );
}

function actions({ rows }, picked, tableAddress) {
  const ids = (picked.length ? picked : rows.filter((row) => row.cells).map((row) => row.id)).sort(
    (a, b) => a - b,
  );
  const curves = picked.length
    ? `Curves of ${count(ids.length, "run")}`
    : `Curves of these ${whole(ids.length)}`;
  return toolbar(
    h(
      "a",
      {
        class: `button ${picked.length ? "primary" : ""}`,
        href: address("/curves", { runs: ids.join(",") }),
      },
      curves,
    ),
    ids.length > 0 && h("a", { class: "button", href: tableAddress }, "Table over seeds"),
    picked.length > 1 &&
      h("a", { class: "button", href: address("/samples", { runs: ids.join(",") }) }, "Their samples"),
    picked.length === 2 &&
      h("a", { class: "button", href: address("/diff", { a: ids[0], b: ids[1] }) }, "Diff the two"),
    picked.length > 0 && h("a", { href: changed({ pick: null }) }, "Clear"),
  );
}
