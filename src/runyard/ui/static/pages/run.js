// One run, in four tabs.

import { address, change, changeSoon, changed } from "../lib/address.js";
import { get, orError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { whole } from "../lib/format.js";
import { curvePanel, loadCurves } from "../parts/curve-panel.js";
import "../parts/log.js";
import { attempts, findings, lineage, tiles } from "../parts/run-facts.js";
import { settings } from "../parts/run-settings.js";
import { sample } from "../parts/sample.js";
import { empty, runLink, section, select, status, sweepLink, tags, toolbar, when } from "../parts/widgets.js";

const TABS = { overview: overviewTab, settings: settingsTab, log: logTab, samples: samplesTab };

export const title = ({ run }) => `${run.id} ${run.name}`;

export async function load({ id, tab, query }) {
  const [run, curves, why] = await Promise.all([
    get(`/runs/${id}`),
    !tab && loadCurves(id, query),
    !tab && orError(get(`/runs/${id}/why`)),
  ]);
  const samples = tab === "samples" && (await loadSamples(run, query));
  return { run, curves, why, samples, live: run.live };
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
      status(run.status),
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

function overviewTab({ run, curves, why }, query) {
  return [
    findings(why),
    tiles(run),
    section("Curves", null, curvePanel(curves, query)),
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

function logTab({ run }, query) {
  if (!run.logs.length) return empty(run.live ? "Its log appears when it starts." : "This run has no log.");
  const file = run.logs.includes(query.get("file")) ? query.get("file") : run.logs[0];
  return [
    toolbar(
      select("Log", run.logs, file, (name) => change({ file: name })),
      run.status === "running" && h("span", { class: "muted" }, "Following; scroll up to pause"),
      h("span", { class: "grows" }),
      h(
        "a",
        {
          class: "button",
          download: true,
          href: address(`/api/runs/${run.id}/log`, { file, download: true }),
        },
        "Download",
      ),
    ),
    h("run-log", { class: "card", "data-key": file, model: { id: run.id, file } }),
  ];
}

const sampleSteps = (run) => [...new Set(run.samples.map((one) => one.step))];

/** The step that the address names, else the newest. */
function sampleStep(run, query) {
  const steps = sampleSteps(run);
  return steps.find((step) => String(step) === query.get("step")) ?? steps.at(-1);
}

function loadSamples(run, query) {
  const step = sampleStep(run, query);
  const content = async (one) => {
    const path = `/runs/${run.id}/samples/${step}/${encodeURIComponent(one.name)}`;
    return { ...one, ...(one.is_picture ? { picture: `/api${path}` } : await orError(get(path))) };
  };
  return Promise.all(run.samples.filter((one) => one.step === step).map(content));
}

function samplesTab({ run, samples }, query) {
  if (!run.samples.length)
    return empty("This run has no samples. A recipe writes them after each validation.");
  const steps = sampleSteps(run);
  const place = steps.indexOf(sampleStep(run, query));
  const neighbour = (text, step) =>
    h("a", { class: "button", href: step != null && changed({ step }) }, text);
  const oninput = (event) => changeSoon({ step: steps[event.target.value] });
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
        oninput,
      }),
      neighbour("Earlier", steps[place - 1]),
      neighbour("Later", steps[place + 1]),
    ),
    h("div", { class: "samples" }, samples.map(sample)),
  ];
}
