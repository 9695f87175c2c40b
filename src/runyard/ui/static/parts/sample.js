// One sample: a picture, a text, or a table if every line has the same tabs.

import { isReport } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { withToken } from "../lib/token.js";
import { note, problem, table } from "./widgets.js";

export function sample({ name, step, picture, text, error, is_cut: isCut }, remark) {
  const rows = text
    ?.replace(/\n$/, "")
    .split("\n")
    .map((line) => line.split("\t"));
  const isTable =
    rows?.length > 1 && rows[0].length > 1 && rows.every((row) => row.length === rows[0].length);
  const tableRow = (cells) =>
    h(
      "tr",
      {},
      cells.map((cell) => h("td", { class: "wraps" }, cell)),
    );
  return h(
    "figure",
    { class: `card sample ${isTable ? "wide" : ""}` },
    h("figcaption", {}, name, remark && h("span", { class: "muted" }, ` ${remark}`)),
    picture && h("img", { src: isReport ? picture : withToken(picture), alt: `${name} at step ${step}` }),
    isTable ? table(name, rows[0], rows.slice(1).map(tableRow)) : text != null && h("pre", {}, text),
    isCut && note("The rest is in the run's folder."),
    error && problem(error),
  );
}
