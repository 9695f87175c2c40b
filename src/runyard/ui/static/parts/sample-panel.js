// The samples of one or more runs at a step, with each run in a column of its own.

import { changeSoon, changed } from "../lib/address.js";
import { get, orError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { whole } from "../lib/format.js";
import { sample } from "./sample.js";
import { empty, note, problem, runLink, toolbar } from "./widgets.js";

export const loadSamples = (runs, query) => orError(get("/samples", { runs, step: query.get("step") }));

export function samplePanel({ error, steps, step: shown, runs, names, notes }, query) {
  if (error) return problem(error);
  if (!steps.length)
    return [
      notes.map(note),
      empty("There are no samples. A recipe writes them, and a script can with runyard.log."),
    ];
  const asked = steps.indexOf(Number(query.get("step") ?? NaN)); // the controls answer before the server does
  const place = asked < 0 ? steps.indexOf(shown) : asked;
  const neighbour = (text, step) =>
    h("a", { class: "button", href: step != null && changed({ step }) }, text);
  const card = (one) => sample(one, one.step !== shown && `from step ${whole(one.step)}`);
  const cell = (run, name) => {
    const one = run.samples.find((other) => other.name === name);
    return one ? card(one) : h("p", { class: "card sample muted" }, `No ${name} up to this step`);
  };
  return [
    toolbar(
      h("strong", { class: "step" }, `Step ${whole(steps[place])}`),
      h("input", {
        type: "range",
        class: "grows",
        "aria-label": "Step",
        "aria-valuetext": steps[place],
        max: steps.length - 1,
        value: place,
        oninput: (event) => changeSoon({ step: steps[event.target.value] }),
      }),
      neighbour("Earlier", steps[place - 1]),
      neighbour("Later", steps[place + 1]),
    ),
    h("div", {}, notes.map(note)),
    runs.length === 1
      ? h("div", { class: "samples" }, runs[0].samples.map(card))
      : h(
          "div",
          {
            class: "compared",
            style: `--runs: ${runs.length}`,
            role: "region",
            "aria-label": "Samples",
            tabindex: 0,
          },
          runs.map((run) => h("h2", {}, runLink(run.id, run.label))),
          names.map((name) => runs.map((run) => cell(run, name))),
        ),
  ];
}
