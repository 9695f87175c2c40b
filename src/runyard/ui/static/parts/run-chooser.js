// The heading of a page that shows several runs, with a box to name them in.

import { address, change } from "../lib/address.js";
import { h } from "../lib/dom.js";

export const chosenRuns = (query) => query.get("runs") || "last";

/** `ids` are the runs that were found, and `unset` is what a new choice takes out of the address. */
export function runChooser(title, query, ids, { verb, unset, other }) {
  const onsubmit = (event) => {
    event.preventDefault();
    change({ runs: event.target.elements.runs.value, ...unset });
  };
  return h(
    "form",
    { class: "toolbar", onsubmit },
    h("h1", {}, title),
    h("input", {
      type: "search",
      name: "runs",
      class: "grows",
      "aria-label": "Runs",
      placeholder: "Runs, such as 3, 7-9, s2 or a name",
      spellcheck: "false",
      value: chosenRuns(query),
    }),
    h("button", {}, verb),
    h("a", { href: address("/", { pick: ids?.join(",") }) }, "Choose in the table"),
    h("a", { href: address(`/${other}`, { runs: chosenRuns(query) }) }, `Their ${other}`),
  );
}
