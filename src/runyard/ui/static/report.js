// A report: the page's parts, drawn from data inside the file.

import { anchors } from "./lib/address.js";
import { h, patch } from "./lib/dom.js";
import { count, moment } from "./lib/format.js";
import { startTheme } from "./lib/theme.js";
import { charts } from "./parts/charts.js";
import { resultTable } from "./parts/results.js";
import { attempts, findings, tiles } from "./parts/run-facts.js";
import { settings } from "./parts/run-settings.js";
import { runTable } from "./parts/run-table.js";
import { sample } from "./parts/sample.js";
import { sweepResults } from "./parts/sweep-results.js";
import { checkbox, runStatus, section, toolbar } from "./parts/widgets.js";

const data = JSON.parse(document.getElementById("data").textContent);
const view = { log: data.log, span: null };

for (const { id } of data.table.rows) anchors.set(id, `#row-${id}`);
for (const { id } of data.runs) anchors.set(id, `#run-${id}`);

function draw(changes) {
  const { table, runs } = data;
  Object.assign(view, changes);
  const controls = toolbar(
    view.span && h("button", { type: "button", onclick: () => draw({ span: null }) }, "Reset zoom"),
    checkbox("Log scale", view.log, (log) => draw({ log })),
  );
  patch(
    document.getElementById("view"),
    h("h1", {}, data.title),
    h(
      "p",
      { class: "subtitle" },
      `${count(table.total, "run")} · written ${moment(data.made)} by runyard ${data.version}`,
    ),
    data.sweeps.map((sweep) => section(`Sweep s${sweep.id}: ${sweep.name}`, null, sweepResults(sweep))),
    data.results && section("Results", null, resultTable(data.results)),
    section("Curves", controls, charts(data.curves, { ...view, onZoom: (span) => draw({ span }) })),
    section("Runs", h("span", { class: "muted" }, table.taken), runTable(table)),
    section(
      runs.length < table.total ? `${runs.length} of the runs in detail` : "In detail",
      null,
      runs.map(details),
    ),
  );
}

function details(run) {
  return h(
    "details",
    { class: "card fold", id: `run-${run.id}`, open: data.runs.length === 1 },
    h("summary", {}, h("span", { class: "id" }, run.id), h("strong", {}, run.name), runStatus(run)),
    findings(run.why),
    tiles(run),
    run.samples.length > 0 &&
      section(
        "Newest samples",
        null,
        h(
          "div",
          { class: "samples" },
          run.samples.map((one) => sample(one, `at step ${one.step}`)),
        ),
      ),
    attempts(run),
    settings(run),
  );
}

function unfold(hash) {
  const target = document.getElementById(hash.slice(1));
  if (target?.matches("details")) target.open = true;
  return target;
}

document.addEventListener("click", (event) =>
  unfold(event.target.closest("a[href]")?.getAttribute("href") ?? "#"),
);
addEventListener("hashchange", () => unfold(location.hash));
startTheme();
draw();
unfold(location.hash)?.scrollIntoView();
