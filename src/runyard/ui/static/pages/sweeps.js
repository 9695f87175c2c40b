// All sweeps, each with its best result.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { empty, status, statuses, table, when } from "../parts/widgets.js";

export const title = () => "Sweeps";
export const load = () => get("/sweeps");

export function render({ sweeps }) {
  if (!sweeps.length) {
    return empty(
      "There are no sweeps here yet. Try:",
      h("code", {}, "runyard run job.yaml --sweep optim.lr=1e-4,3e-4"),
    );
  }
  const headings = ["Sweep", "Name", "Method", "Parameters", "Trials", "Best", "Created"];
  return [h("h1", {}, "Sweeps"), table("Sweeps", headings, sweeps.map(row))];
}

function row(sweep) {
  const id = h("td", { class: "id narrow" }, `s${sweep.id}`);
  if (sweep.damage)
    return h(
      "tr",
      {},
      id,
      h("td", {}, status("damaged")),
      h("td", { colspan: 5, class: "muted wraps" }, sweep.damage),
    );
  const result = sweep.best?.result;
  return h(
    "tr",
    {},
    id,
    h("td", { class: "name", title: sweep.name }, h("a", { href: `/sweeps/${sweep.id}` }, sweep.name)),
    h("td", {}, sweep.method),
    h("td", { class: "clipped", title: sweep.keys.join(", ") }, sweep.keys.join(", ")),
    h("td", {}, statuses(sweep.counts)),
    h(
      "td",
      { class: "wraps" },
      result && `${number(result.mean)} `,
      h("span", { class: "muted" }, sweep.caption),
    ),
    h("td", { class: "muted" }, when(sweep.created)),
  );
}
