// The samples of chosen runs, side by side.

import { chosenRuns, runChooser } from "../parts/run-chooser.js";
import { loadSamples, samplePanel } from "../parts/sample-panel.js";

export const title = () => "Samples";
export const load = ({ query }) => loadSamples(chosenRuns(query), query);

export function render(samples, { query }) {
  const ids = samples.runs?.map((run) => run.id);
  return [
    runChooser("Samples", query, ids, { verb: "Show", unset: { step: null }, other: "curves" }),
    samplePanel(samples, query),
  ];
}
