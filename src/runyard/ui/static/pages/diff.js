// Two runs side by side: what differs in settings, results, code, data and environment.

import { address, change, changed } from "../lib/address.js";
import { get, orError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { alike, apart, setting, whole } from "../lib/format.js";
import { patchView } from "../parts/patch.js";
import { empty, note, problem, runLink, section, status, table } from "../parts/widgets.js";

const SECTIONS = ["settings", "results", "code", "data", "environment"];

export const title = ({ runs }) => (runs ? `Diff ${runs[0].id} and ${runs[1].id}` : "Diff");
export const load = ({ query }) =>
  query.get("a") && query.get("b") ? orError(get("/diff", {}, query)) : { live: false };

export function render(data, { query }) {
  return [
    chooser(query, data.runs),
    data.error && problem(data.error),
    !data.error &&
      !data.runs &&
      empty("Name two runs above, or select two in the table.", h("a", { href: "/" }, "All runs")),
    data.runs && differences(data),
    data.patch?.length > 0 && section("Changes to the code", null, patchView(data.patch)),
    data.patch_left_out > 0 &&
      note(`runyard diff --full prints the other ${whole(data.patch_left_out)} lines.`),
  ];
}

function chooser(query, runs) {
  const box = (name, label) =>
    h("input", {
      type: "text",
      name,
      size: 7,
      required: true,
      "aria-label": label,
      placeholder: label,
      value: query.get(name) ?? "",
    });
  const onsubmit = (event) => {
    event.preventDefault();
    change(Object.fromEntries(new FormData(event.target)));
  };
  return h(
    "form",
    { class: "toolbar", onsubmit },
    h("h1", {}, "Diff"),
    box("a", "First run"),
    box("b", "Second run"),
    h("button", {}, "Compare"),
    runs && h("a", { href: changed({ a: query.get("b"), b: query.get("a") }) }, "Swap"),
    runs &&
      h("a", { href: address("/curves", { runs: runs.map((run) => run.id).join(",") }) }, "Their curves"),
    runs &&
      h("a", { href: address("/samples", { runs: runs.map((run) => run.id).join(",") }) }, "Their samples"),
  );
}

function differences({ runs, sections, unknown }) {
  const headings = [
    h("td"),
    runs.map((run) =>
      h("th", { scope: "col" }, runLink(run.id, `${run.id} ${run.name}`), status(run.status)),
    ),
  ];
  const rows = SECTIONS.map((name) => {
    const pairs = Object.entries(sections[name]);
    const cells = (values) => {
      const show = name === "results" ? apart(values) : alike(values, setting, 17);
      return values.map((value) =>
        value == null ? h("td", { class: "muted" }, "–") : h("td", {}, show(value)),
      );
    };
    return [
      h(
        "tr",
        { class: "group" },
        h(
          "th",
          { colspan: 3, scope: "rowgroup" },
          name,
          !pairs.length && h("span", { class: "muted" }, unknown.includes(name) ? "not compared" : "the same"),
        ),
      ),
      pairs.map(([key, values]) => h("tr", {}, h("th", { scope: "row" }, key), cells(values))),
    ];
  });
  return table("Differences", headings, rows, "pairs differences");
}
