// Small pieces that many pages share.

import { changed, isReport, runAddress } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { age, count, moment, whole } from "../lib/format.js";
import { withToken } from "../lib/token.js";

const STATUSES = [
  "running",
  "queued",
  "done",
  "stopped",
  "diverged",
  "failed",
  "lost",
  "interrupted",
  "cancelled",
  "damaged",
];

export const status = (name, text = name) => h("span", { class: `status ${name}` }, text);
export const inOrder = (counts) =>
  STATUSES.filter((name) => counts[name]).map((name) => [name, counts[name]]);
export const runLink = (id, ...text) => h("a", { href: runAddress(id) }, text.length ? text : id);
export const sweepLink = (label) => (isReport ? label : h("a", { href: `/sweeps/${label.slice(1)}` }, label));
export const tags = (names) => names.map((name) => h("span", { class: "tag", title: name }, name));
export const note = (text) => h("p", { class: "note" }, text);
export const problem = (text) => h("p", { class: "problem", role: "alert" }, text);
export const empty = (text, ...more) => h("div", { class: "empty" }, h("p", {}, text), more);
export const toolbar = (...controls) => h("div", { class: "toolbar" }, controls);
export const when = (iso) =>
  h("time", { datetime: iso, title: moment(iso) }, isReport ? moment(iso) : age(iso));

export const download = (text, path, query, kind = "button") =>
  h("a", { class: kind, download: true, href: withToken(`/api${path}`, query) }, text);

export function pager({ page, pages, matching, total }, noun) {
  const link = (text, target) =>
    h("a", { class: "button", href: target >= 1 && target <= pages && changed({ page: target }) }, text);
  const amount = matching === total ? count(total, noun) : `${whole(matching)} of ${count(total, noun)}`;
  return [
    h("span", { class: "muted" }, pages > 1 ? `${amount} · page ${page} of ${whole(pages)}` : amount),
    pages > 1 && [link("Previous", page - 1), link("Next", page + 1)],
  ];
}

/** An exit code of 0 does not hide that a run diverged. */
export const runStatus = (run) => status(run.diverged ? "diverged" : run.status);

export function statuses(counts) {
  const found = inOrder(counts);
  const isOne = found.length === 1 && found[0][1] === 1 && Object.keys(counts).length === 1;
  return h(
    "span",
    { class: "statuses" },
    found.map(([name, n]) => status(name, isOne ? name : `${whole(n)} ${name}`)),
  );
}

export function section(title, controls, ...content) {
  return h("section", {}, h("div", { class: "heading" }, h("h2", {}, title), controls), content);
}

/** A table that scrolls by itself, by keyboard too. A heading is a text or a cell. */
export function table(label, headings, rows, kind = "") {
  const cells = headings?.map((heading) =>
    typeof heading === "string" ? h("th", { scope: "col" }, heading) : heading,
  );
  return h(
    "div",
    { class: `card scroller ${kind}`, role: "region", "aria-label": label, tabindex: 0 },
    h("table", {}, cells && h("thead", {}, h("tr", {}, cells)), h("tbody", {}, rows)),
  );
}

export const numberHeading = (text) => h("th", { scope: "col", class: "number" }, text);
export const numberCell = (...content) => h("td", { class: "number" }, content);

export function checkbox(label, checked, set) {
  const box = h("input", { type: "checkbox", checked, onchange: (event) => set(event.target.checked) });
  return h("label", { class: "check" }, box, label);
}

export function select(label, options, chosen, set) {
  const choices = options.map((option) => h("option", { value: option }, option));
  const list = h(
    "select",
    { "aria-label": label, value: chosen, onchange: (event) => set(event.target.value) },
    choices,
  );
  return h("label", { class: "field" }, h("span", {}, label), list);
}

/** Links that exclude each other. A choice is its text, whether it holds now, and its change to the address. */
export function segments(label, choices) {
  const links = choices.map(([text, holds, changes]) =>
    h("a", { href: changed(changes), "aria-current": `${holds}` }, text),
  );
  return h("div", { class: "segments", role: "group", "aria-label": label }, links);
}

export const menu = (label, ...content) =>
  h(
    "details",
    { class: "menu" },
    h("summary", { class: "button" }, label),
    h("div", { class: "card" }, content),
  );

/** A menu of checkboxes. `set` gets the new choice, or null for the usual one. */
export function picker(label, options, chosen, set, textOf = (option) => option) {
  const choice = (option) =>
    h(
      "div",
      { class: "choice" },
      checkbox(textOf(option), chosen.includes(option), (isOn) =>
        set(isOn ? [...chosen, option] : chosen.filter((other) => other !== option)),
      ),
      h(
        "button",
        { type: "button", "aria-label": `Only ${textOf(option)}`, onclick: () => set([option]) },
        "only",
      ),
    );
  return menu(label, options.map(choice), h("button", { type: "button", onclick: () => set(null) }, "Reset"));
}
