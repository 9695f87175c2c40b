// One run, in tabs.

import { address, changeSoon } from "../lib/address.js";
import { get, orError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { whole } from "../lib/format.js";
import { charts } from "../parts/charts.js";
import { curvePanel, loadCurves } from "../parts/curve-panel.js";
import { filesTab, loadFiles, somePictures } from "../parts/files-tab.js";
import { loadLog, logTab } from "../parts/log-tab.js";
import { attempts, findings, lineage, tiles } from "../parts/run-facts.js";
import { settings } from "../parts/run-settings.js";
import { loadSamples, samplePanel } from "../parts/sample-panel.js";
import { runLink, runStatus, section, sweepLink, tags, toolbar, when } from "../parts/widgets.js";

const TABS = {
  overview: overviewTab,
  settings: settingsTab,
  log: logTab,
  samples: ({ content }, query) => samplePanel(content, query),
  files: filesTab,
};
const CONTENT = { log: loadLog, samples: (run, query) => loadSamples(run.id, query), files: loadFiles };

export const title = ({ run }) => `${run.id} ${run.name}`;

export async function load({ id, tab, query }) {
  const [run, curves, why, pictures, usage] = await Promise.all([
    get(`/runs/${id}`),
    !tab && loadCurves(id, query),
    !tab && orError(get(`/runs/${id}/why`)),
    !tab && orError(get(`/runs/${id}/files`, { pictures: true })),
    !tab && orError(get(`/runs/${id}/usage`)),
  ]);
  return { run, curves, why, pictures, usage, content: await CONTENT[tab]?.(run, query), live: run.live };
}

export function render(data, { tab = "overview", query }) {
  const { run } = data;
  const tabLink = (name) =>
    h(
      "a",
      {
        href: `/runs/${run.id}${name === "overview" ? "" : `/${name}`}`,
        "aria-current": name === tab && "page",
      },
      name,
    );
  return [
    h(
      "div",
      { class: "title" },
      h("h1", {}, h("span", { class: "id" }, run.id), " ", run.name),
      runStatus(run),
      h("span", {}, tags(run.tags)),
      h("span", { class: "grows" }),
      h(
        "a",
        { class: "button", href: address("/diff", { a: run.parent, b: run.id }) },
        run.parent ? "Diff with its parent" : "Diff",
      ),
    ),
    h(
      "p",
      { class: "subtitle" },
      origin(run)
        .filter(Boolean)
        .map((part, place) => [place > 0 && " · ", part]),
    ),
    h(
      "div",
      { class: "remarks" },
      [run.description, ...run.notes].filter(Boolean).map((text) => h("p", {}, text)),
    ),
    h("nav", { class: "tabs", "aria-label": "Parts of this run" }, Object.keys(TABS).map(tabLink)),
    h("div", { "data-key": tab }, TABS[tab](data, query)),
  ];
}

function origin(run) {
  return [
    run.recipe ?? "command",
    when(run.created),
    run.sweep && ["sweep ", sweepLink(run.sweep)],
    run.parent && [
      "forked from ",
      runLink(run.parent, `run ${run.parent}`),
      run.parent_step != null && ` at step ${whole(run.parent_step)}`,
    ],
    run.reason,
  ];
}

function overviewTab({ run, curves, why, pictures, usage }, query) {
  return [
    findings(why, run),
    tiles(run),
    section("Curves", null, curvePanel(curves, query)),
    somePictures(run.id, pictures),
    usage.charts?.length > 0 &&
      section(
        "Use of the machine",
        null,
        h("div", { class: "usage" }, charts(usage, { hasLegend: usage.legend.length > 1, fromZero: true })),
      ),
    lineage(run),
    attempts(run),
  ];
}

function settingsTab({ run }, query) {
  const search = query.get("q") ?? "";
  const oninput = (event) => changeSoon({ q: event.target.value || null });
  const box = {
    type: "search",
    class: "grows",
    "aria-label": "Find",
    placeholder: "Find a setting or a package",
    value: search,
    oninput,
  };
  return [toolbar(h("input", box)), settings(run, search)];
}
