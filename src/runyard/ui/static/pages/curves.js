// The curves of chosen runs.

import { curvePanel, loadCurves } from "../parts/curve-panel.js";
import { chosenRuns, runChooser } from "../parts/run-chooser.js";

export const title = () => "Curves";
export const load = ({ query }) => loadCurves(chosenRuns(query), query);

export function render(curves, { query }) {
  const ids = curves.legend?.flatMap((entry) => entry.runs);
  return [
    runChooser("Curves", query, ids, { verb: "Draw", unset: { from: null, to: null }, other: "samples" }),
    curvePanel(curves, query),
  ];
}
