// A sweep's results over two of its parameters, as a table of coloured cells.

import { change, groupAddress } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { distinct, number, setting, settingsAlike } from "../lib/format.js";
import { goodness, heat } from "./heat.js";
import { inOrder, section, select, toolbar } from "./widgets.js";

const MOST_VALUES = 30;

export function heatMap(sweep, query) {
  const valueOf = (group, key) => group.settings[sweep.keys.indexOf(key)];
  const values = (key) => distinct(sweep.groups.map((group) => valueOf(group, key)));
  const mostValues = sweep.method === "grid" ? MOST_VALUES : Math.min(MOST_VALUES, sweep.groups.length / 2);
  const keys = sweep.keys.filter((key) => values(key).length > 1 && values(key).length <= mostValues);
  if (keys.length < 2 || !sweep.metric) return null;

  const asked = (name, among) => (among.includes(query?.get(name)) ? query.get(name) : among[0]);
  const across = asked("across", keys);
  const others = keys.filter((key) => key !== across);
  const down = asked("down", others);
  const cells = new Map(); // the groups come best first, and the first one to reach a cell keeps it
  for (const group of sweep.groups) {
    const place = JSON.stringify([valueOf(group, across), valueOf(group, down)]);
    if (!cells.has(place)) cells.set(place, group);
  }
  const share = goodness({ ...sweep, groups: [...cells.values()] });
  const [xs, ys] = [values(across), values(down)];
  const label = (value, scope) =>
    h("th", { scope, title: setting(value) }, settingsAlike(scope === "col" ? xs : ys)(value));
  const choice =
    query &&
    keys.length > 2 &&
    toolbar(
      select("Across", keys, across, (key) => change({ across: key })),
      select("Down", others, down, (key) => change({ down: key })),
    );
  const isChoice = cells.size < sweep.groups.length;
  if (isChoice && !sweep.goal) return null; // nothing says which of a cell's settings to show
  const meaning = `${sweep.metric}${isChoice ? ", the best over the other parameters" : ""}`;
  return section(
    "Heat map",
    choice,
    h(
      "div",
      { class: "card scroller heat-map", role: "region", "aria-label": "Heat map", tabindex: 0 },
      h(
        "table",
        {},
        h("caption", {}, `${meaning}. The stronger the colour, the ${sweep.goal ? "better" : "higher"}.`),
        h(
          "thead",
          {},
          h("tr", {}, h("td"), h("th", { class: "key", colspan: xs.length }, across)),
          h(
            "tr",
            {},
            h("th", { class: "key" }, down),
            xs.map((x) => label(x, "col")),
          ),
        ),
        h(
          "tbody",
          {},
          ys.map((y) =>
            h(
              "tr",
              {},
              label(y, "row"),
              xs.map((x) => cell(cells.get(JSON.stringify([x, y])), share)),
            ),
          ),
        ),
      ),
    ),
  );
}

function cell(group, share) {
  if (!group) return h("td");
  const link = (text) =>
    h("a", { href: groupAddress(group.runs), title: `Run ${group.runs.join(", ")}` }, text);
  if (!group.result)
    return h(
      "td",
      { class: "blank" },
      link(group.counts.diverged ? "diverged" : inOrder(group.counts)[0][0].replace("done", "no value")),
    );
  const failed = (group.counts.failed ?? 0) + (group.counts.lost ?? 0);
  return h(
    "td",
    { class: share(group) > 0.55 && "strong", style: `background: ${heat(share(group))}` },
    link([
      number(group.result.mean),
      group.counts.diverged && h("small", {}, `${group.counts.diverged} diverged`),
      failed > 0 && h("small", {}, `${failed} failed`),
    ]),
  );
}
