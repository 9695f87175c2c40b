// Shows a unified diff side by side.

import { h } from "../lib/dom.js";
import { table } from "./widgets.js";

const HUNK = /^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@/;

export function patchView(lines) {
  const rows = [];
  for (let at = 0; at < lines.length;) {
    const line = lines[at++];
    const hunk = HUNK.exec(line);
    if (hunk) at = addHunk(rows, lines, at, hunk);
    else if (!line.startsWith("--- "))
      rows.push(h("tr", { class: "group" }, h("th", { colspan: 4 }, line.replace(/^\+\+\+ \d+\//, ""))));
  }
  return table("Changes to the code", null, rows, "patch");
}

/** A hunk is read by its counts, since a line of code may itself look like a header. */
function addHunk(rows, lines, at, [, oldStart, oldCount = 1, newStart, newCount = 1]) {
  const [left, right] = [
    [oldStart, oldCount],
    [newStart, newCount],
  ].map(([start, size]) => ({
    next: Number(start),
    end: Number(start) + Number(size),
    cells: [],
  }));
  const add = (side, kind, text) =>
    side.cells.push([h("td", { class: "line" }, side.next++), h("td", { class: kind }, text)]);
  const level = () => {
    const length = Math.max(left.cells.length, right.cells.length);
    for (const { cells } of [left, right])
      while (cells.length < length) cells.push([h("td", { class: "line" }), h("td")]);
  };
  while (at < lines.length && (left.next < left.end || right.next < right.end)) {
    const [sign, text] = [lines[at][0], lines[at++].slice(1)];
    if (sign === " ") level();
    if (sign !== "+") add(left, sign === "-" && "removed", text);
    if (sign !== "-") add(right, sign === "+" && "added", text);
  }
  level();
  rows.push(
    left.cells.map((cells, place) => h("tr", { class: place === 0 && "hunk" }, cells, right.cells[place])),
  );
  return at;
}
