// A run's logs: which one, a search of all of it, and its lines.

import { address, change, changed } from "../lib/address.js";
import { get, orError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, whole } from "../lib/format.js";
import "./log.js";
import { download, empty, problem, select, toolbar } from "./widgets.js";

const chosen = (run, query) => (run.logs.includes(query.get("file")) ? query.get("file") : run.logs[0]);

/** A search may read a gigabyte, so it is done once for an address and not at every poll. */
let searched = {};

export function loadLog(run, query) {
  const file = chosen(run, query);
  if (file && !query.has("file")) {
    query.set("file", file); // so that a retry does not take the log away from its reader
    if (location.pathname === `/runs/${run.id}/log`) history.replaceState(null, "", changed({ file }));
  }
  if (!file || !query.get("q")) return null;
  const [path, asked] = [
    `/runs/${run.id}/log/search`,
    { file, q: query.get("q"), first: query.get("first") },
  ];
  const key = address(path, asked);
  if (searched.key !== key) {
    searched = { key, answer: orError(get(path, asked)) };
    searched.answer.catch(() => (searched = {}));
  }
  return searched.answer;
}

export function logTab({ run, content: found }, query) {
  if (!run.logs.length) return empty(run.live ? "Its log appears when it starts." : "This run has no log.");
  const file = chosen(run, query);
  const line = Math.max(0, parseInt(query.get("line"))) || null;
  const open = (name) => ({ file: name, line: null, first: null });
  const onsubmit = (event) => {
    event.preventDefault();
    searched = {};
    change({ q: event.target.elements.q.value || null, first: null });
  };
  const attempt = (name) => name.split(",")[0];
  return [
    toolbar(
      select("Log", run.logs, file, (name) => change(open(name))),
      h(
        "form",
        { class: "search grows", onsubmit },
        h("input", {
          type: "search",
          name: "q",
          class: "grows",
          "aria-label": "Search the log",
          placeholder: "Search the whole log",
          spellcheck: "false",
          value: query.get("q") ?? "",
        }),
        h("button", {}, "Search"),
      ),
      attempt(file) !== attempt(run.logs[0]) &&
        h("a", { href: changed(open(run.logs[0])) }, `Go to ${attempt(run.logs[0])}`),
      line && h("a", { class: "button", href: changed({ line: null }) }, "To the end"),
      download("Download", `/runs/${run.id}/log`, { file, download: true }),
    ),
    found && query.get("q") && (found.error ? problem(found.error) : matches(found, query, line)),
    h("run-log", { class: "card", "data-key": file, model: { id: run.id, file, line } }),
  ];
}

function matches({ matches: found, next }, query, chosenLine) {
  const words = query.get("q");
  const item = ([line, text]) => {
    const at = text.toLowerCase().indexOf(words.toLowerCase());
    const end = at + words.length;
    return h(
      "a",
      { href: changed({ line }), "aria-current": `${line === chosenLine}` },
      h("span", { class: "id" }, line),
      at < 0 ? text : [text.slice(0, at), h("mark", {}, text.slice(at, end)), text.slice(end)],
    );
  };
  const from = query.has("first") ? ` from line ${whole(query.get("first"))} on` : "";
  return h(
    "div",
    { class: "card matches" },
    h(
      "p",
      { role: "status" },
      found.length
        ? `${next ? "The first " : ""}${count(found.length, "matching line")}${from}. `
        : `No line matches${from}. `,
      next && h("a", { href: changed({ first: next }) }, "Further matches"),
    ),
    h("div", {}, found.map(item)),
  );
}
