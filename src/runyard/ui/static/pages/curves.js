// The curves of chosen runs.

import { address, change } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { curvePanel, loadCurves } from "../parts/curve-panel.js";

const chosen = (query) => query.get("runs") || "last";

export const title = () => "Curves";
export const load = ({ query }) => loadCurves(chosen(query), query);

export function render(curves, { query }) {
  const onsubmit = (event) => {
    event.preventDefault();
    change({ runs: event.target.elements.runs.value, from: null, to: null });
  };
  const pick = curves.legend?.flatMap((entry) => entry.runs).join(",");
  return [
    h(
      "form",
      { class: "toolbar", onsubmit },
      h("h1", {}, "Curves"),
      h("input", {
        type: "search",
        name: "runs",
        class: "grows",
        "aria-label": "Runs",
        placeholder: "Runs, such as 3, 7-9, s2 or a name",
        spellcheck: "false",
        value: chosen(query),
      }),
      h("button", {}, "Draw"),
      h("a", { href: address("/", { pick }) }, "Choose in the table"),
    ),
    curvePanel(curves, query),
  ];
}
