// A report: the page's parts, drawn from data inside the file.

import { h, patch } from "./lib/dom.js";
import { count, moment } from "./lib/format.js";
import { startTheme } from "./lib/theme.js";
import { charts } from "./parts/charts.js";
import { attempts, findings, tiles } from "./parts/run-facts.js";
import { settings } from "./parts/run-settings.js";
import { runTable } from "./parts/run-table.js";
import { sample } from "./parts/sample.js";
import { sweepResults } from "./parts/sweep-results.js";
import { checkbox, section, status } from "./parts/widgets.js";

const data = JSON.parse(document.getElementById("data").textContent);

function draw() {
  const { table, runs } = data;
  const setLog = (isLog) => {
    data.log = isLog;
    draw();
  };
  patch(
    document.getElementById("view"),
    h("h1", {}, data.title),
    h(
      "p",
      { class: "subtitle" },
      `${count(table.total, "run")} · written ${moment(data.made)} by runyard ${data.version}`,
    ),
    runTable(table),
    section("Curves", checkbox("Log scale", data.log, setLog), charts(data.curves, { log: data.log })),
    data.sweeps.map((sweep) => section(`Sweep s${sweep.id}: ${sweep.name}`, null, sweepResults(sweep))),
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
    h("summary", {}, h("span", { class: "id" }, run.id), h("strong", {}, run.name), status(run.status)),
    findings(run.why),
    tiles(run),
    run.samples.length > 0 &&
      section(
        `Samples at step ${run.samples[0].step}`,
        null,
        h("div", { class: "samples" }, run.samples.map(sample)),
      ),
    attempts(run),
    settings(run),
  );
}

addEventListener("hashchange", () =>
  document.getElementById(location.hash.slice(1))?.setAttribute("open", ""),
);
startTheme(draw);
draw();
