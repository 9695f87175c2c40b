// Shows the page that the address names, and keeps it up to date.
// A page has `load(route)`, which gets its data, `title(data)` and `render(data, route)`.

import { go, parameters } from "./lib/address.js";
import { Refusal, pause } from "./lib/api.js";
import { h, patch } from "./lib/dom.js";
import { startTheme } from "./lib/theme.js";
import * as curves from "./pages/curves.js";
import * as diff from "./pages/diff.js";
import * as run from "./pages/run.js";
import * as runs from "./pages/runs.js";
import * as samples from "./pages/samples.js";
import * as sweep from "./pages/sweep.js";
import * as sweeps from "./pages/sweeps.js";
import * as table from "./pages/table.js";
import { empty } from "./parts/widgets.js";

const LIVE_MILLISECONDS = 2000;
const IDLE_MILLISECONDS = 5000;
const ROUTES = [
  [/^\/$/, runs, "runs"],
  [/^\/runs\/(?<id>\d+)(?:\/(?<tab>settings|log|samples|files))?$/, run, "runs"],
  [/^\/sweeps$/, sweeps, "sweeps"],
  [/^\/sweeps\/(?<id>\d+)$/, sweep, "sweeps"],
  [/^\/curves$/, curves, "curves"],
  [/^\/samples$/, samples, "samples"],
  [/^\/table$/, table, "runs"],
  [/^\/diff$/, diff, "diff"],
];
const ORDERING = ["sort", "order", "page", "q", "status", "by", "goal", "at"];
const nowhere = { load: () => Promise.reject(new Refusal("There is no such page.")) };

const view = document.getElementById("view");
const trouble = document.getElementById("trouble");
let wanted = null; // the route that the address names
let shown = null; // the route on the screen, and its data

function currentRoute() {
  const path = location.pathname;
  const [pattern, page, section] = ROUTES.find(([candidate]) => candidate.test(path)) ?? [/^/, nowhere];
  return { path, page, section, query: parameters(), ...pattern.exec(path).groups };
}

async function follow() {
  const route = (wanted = currentRoute());
  if (shown?.route.path === route.path) draw(route, shown.data); // the controls answer at once
  view.setAttribute("aria-busy", "true");
  while (route === wanted) {
    const started = performance.now();
    const data = await loaded(route);
    if (route !== wanted) return;
    trouble.hidden = Boolean(data);
    if (data) draw(route, data);
    else trouble.textContent = "runyard ui does not answer, so this page is no longer live. Trying again…";
    view.removeAttribute("aria-busy");
    const gap = data?.live === false ? IDLE_MILLISECONDS : LIVE_MILLISECONDS;
    await pause(Math.max(gap, 3 * (performance.now() - started))); // a slow file system is not kept busy
  }
}

async function loaded(route) {
  try {
    return await route.page.load(route);
  } catch (error) {
    return error instanceof Refusal ? { refusal: error.message, live: false } : null;
  }
}

function draw(route, data) {
  const isAnotherPage = shown && (shown.route.page !== route.page || shown.route.id !== route.id);
  const differs = (name) => shown && shown.route.query.get(name) !== route.query.get(name);
  const [isReordered, isAnotherFile] = [ORDERING.some(differs), differs("path")];
  shown = { route, data };
  if (isAnotherPage) view.replaceChildren();
  patch(
    view,
    data.refusal ? empty(data.refusal, h("a", { href: "/" }, "All runs")) : route.page.render(data, route),
  );
  document.title = data.refusal ? "runyard" : `${route.page.title(data)} · runyard`;
  for (const link of document.querySelectorAll("[data-section]")) {
    link.setAttribute("aria-current", link.dataset.section === route.section ? "page" : "false");
  }
  if (isReordered) for (const rows of view.querySelectorAll(".scroller")) rows.scrollTop = 0;
  if (isAnotherPage || isAnotherFile) {
    view.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
}

function closeMenus(except) {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (menu.contains(except)) continue;
    if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
    menu.open = false;
  }
}

document.addEventListener("click", (event) => {
  closeMenus(event.target);
  const target = event.target.closest("a[href]:not([download])")?.getAttribute("href");
  if (target?.startsWith("/") && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    go(target);
  }
});
document.addEventListener("keydown", (event) => {
  const search = view.querySelector("input[type=search]");
  if (event.key === "Escape") closeMenus(null);
  if (event.key === "/" && search && !event.target.matches("input[type=search], input[type=text]")) {
    event.preventDefault();
    search.focus();
  }
});
addEventListener("popstate", follow);
startTheme();
follow();
