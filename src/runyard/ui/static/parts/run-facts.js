// What a run's overview is made of: findings, figures, lineage and attempts.

import { address } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { duration, moment, number, shortSetting, short, whole } from "../lib/format.js";
import { note, numberCell, numberHeading, problem, runLink, section, status, table } from "./widgets.js";

const withCode = (text) =>
  text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", {}, part) : part));

/** With the run, each place in a log that a finding quotes is a link to that line. */
export function findings(why, run) {
  if (why.error) return problem(why.error);
  const finding = ({ cause, evidence, remedy }, origin) =>
    h(
      "article",
      { class: "card finding" },
      h("h2", {}, origin && h("span", { class: "muted" }, origin), withCode(cause)),
      evidence && h("pre", { tabindex: 0 }, run ? withLinks(evidence, run) : evidence),
      remedy && h("p", {}, h("strong", {}, "What to do: "), withCode(remedy)),
    );
  return h(
    "div",
    {},
    why.findings.map((one) => finding(one)),
    why.earlier?.findings.map((one) => finding(one, `Attempt ${why.earlier.attempt}: `)),
    why.notes.map((text) => note(withCode(text))),
  );
}

function withLinks(text, { id, log_paths: logs }) {
  return text.split(/([\w./-]+:\d+)/).map((part, place) => {
    const [path, line] = part.split(":");
    const isLog = place % 2 && Object.hasOwn(logs, path);
    return isLog ? h("a", { href: address(`/runs/${id}/log`, { file: logs[path], line }) }, part) : part;
  });
}

export function tiles(run) {
  const { step } = run.metrics;
  const { tokens_per_s: tokenRate, tokens, steps_per_s: pace } = run.throughput;
  const left =
    run.status === "running" &&
    run.total_steps &&
    pace &&
    `${duration((run.total_steps - step) / pace)} left`;
  const progress =
    run.total_steps > step && h("progress", { max: run.total_steps, value: step, "aria-label": "Progress" });
  const stepRate = pace && (pace < 1 ? `${number(1 / pace, 3)} s/step` : `${short(pace)} steps/s`);
  return h(
    "dl",
    { class: "tiles" },
    run.headline.map((name) => tile(name, number(run.metrics[name] ?? "NaN"))),
    step != null &&
      tile(
        "Step",
        [whole(step), run.total_steps > 0 && h("small", {}, ` / ${whole(run.total_steps)}`)],
        progress,
      ),
    (tokenRate || stepRate) &&
      tile(
        "Throughput",
        tokenRate ? [short(tokenRate), h("small", {}, " tokens/s")] : stepRate,
        tokenRate && stepRate,
      ),
    tokens > 0 && tile("Tokens", short(tokens)),
    run.seconds > 0 &&
      tile("Time", duration(run.attempts.reduce((sum, attempt) => sum + attempt.seconds, 0)), left),
  );
}

function tile(label, value, detail) {
  return h(
    "div",
    { class: "card" },
    h("dt", { title: label }, label),
    h("dd", {}, value),
    detail && h("dd", { class: "muted" }, detail),
  );
}

export function lineage(run) {
  if (!run.lineage.length) return null;
  const relative = (one) =>
    h(
      "li",
      { style: `margin-left: ${Math.min(one.depth, 6) * 1.25}rem`, class: one.depth > 0 && "fork" },
      one.name == null
        ? `Run ${one.id}`
        : one.id === run.id
          ? h("strong", {}, `${one.id} ${one.name}`)
          : runLink(one.id, `${one.id} ${one.name}`),
      status(one.status),
      one.forked &&
        h("span", { class: "muted" }, one.step == null ? "afresh" : `from step ${whole(one.step)}`),
      Object.entries(one.changes ?? {}).map(([key, value]) =>
        h("code", {}, `${key}=${shortSetting(value) || "null"}`),
      ),
    );
  const runs = run.lineage.filter((one) => one.name != null).map((one) => one.id);
  const together =
    runs.length > 1 &&
    h("a", { href: address("/curves", { runs: runs.join(",") }) }, "Their curves together");
  return section("Lineage", together, h("ul", { class: "card lineage" }, run.lineage.map(relative)));
}

export function attempts(run) {
  const place = (attempt) => [
    attempt.target !== "local" && attempt.target,
    attempt.job && `job ${attempt.job}`,
    attempt.host,
  ];
  const row = (attempt) =>
    h(
      "tr",
      {},
      h("td", { class: "number id" }, attempt.number),
      h("td", {}, status(attempt.status)),
      h("td", {}, attempt.started && moment(attempt.started)),
      numberCell(duration(attempt.seconds)),
      h("td", {}, place(attempt).filter(Boolean).join(" · ")),
      numberCell(attempt.exit_code),
      h("td", { class: "wraps" }, attempt.reason),
    );
  const headings = [
    h("th", { class: "number narrow" }, "No."),
    "Status",
    "Started",
    numberHeading("Time"),
    "Where",
    numberHeading("Exit code"),
    "Reason",
  ];
  return section("Attempts", null, table("Attempts", headings, run.attempts.map(row)));
}
