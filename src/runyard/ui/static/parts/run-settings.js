// A run's settings and the rest of its record, as tables of names and values.

import { h } from "../lib/dom.js";
import { number, setting } from "../lib/format.js";
import { commandLine } from "../lib/shell.js";
import { empty, section, table } from "./widgets.js";

/** With `search`, only the lines that hold that text. */
export function settings(run, search = "") {
  const pairs = (title, values, show = (value) => (value == null ? "null" : setting(value))) => {
    const rows = Object.entries(values ?? {})
      .map(([key, value]) => [key, show(value)])
      .filter((pair) => pair.join(" ").toLowerCase().includes(search.toLowerCase()))
      .map(([key, text]) => h("tr", {}, h("th", { scope: "row" }, key), h("td", {}, text)));
    return rows.length > 0 && section(title, null, table(title, null, rows, "pairs"));
  };
  const given = [pairs("Config", run.config), pairs("Reported by the script", run.reported)];
  const rest = [
    pairs("Job", known(job(run))),
    pairs("Last metrics", run.metrics, (value) => number(value ?? "NaN", 6)),
    pairs("Code", known({ ...run.code, "uncommitted changes": run.uncommitted_changes })),
    pairs("Chosen at the start", run.choices),
    pairs("Variables", run.env),
    pairs("Data", run.data),
    pairs("Machine", known(machine(run))),
    search && pairs("Packages", run.environment?.packages),
  ];
  const columns = [given, rest].map((parts) => parts.some(Boolean) && h("div", {}, parts));
  return columns.some(Boolean) ? h("div", { class: "side-by-side" }, columns) : empty("Nothing matches.");
}

function job(run) {
  return {
    recipe: run.recipe,
    command: Array.isArray(run.command) ? commandLine(run.command) : run.command,
    file: run.file,
    folder: run.path,
    ...run.resources,
    checkpoints: run.checkpoints.join(", "),
    "not exact": run.inexact_because.join("\n"),
  };
}

function machine({ attempts, environment }) {
  const { processor, cpus, memory, gpus } = attempts.findLast((attempt) => attempt.hardware)?.hardware ?? {};
  const { python, runyard } = environment ?? {};
  return {
    processor,
    cpus,
    memory: memory && `${(memory / 2 ** 30).toFixed(1)} GiB`,
    gpus: gpus?.join(", "),
    python,
    runyard,
  };
}

const known = (values) =>
  Object.fromEntries(Object.entries(values).filter(([, value]) => value != null && value !== ""));
