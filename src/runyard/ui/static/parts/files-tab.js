// The files that a run wrote: pictures and text are shown, and any can be downloaded.

import { address, changeSoon, changed } from "../lib/address.js";
import { get, orError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { withToken } from "../lib/token.js";
import {
  download,
  empty,
  note,
  numberCell,
  numberHeading,
  pager,
  problem,
  section,
  table,
  toolbar,
} from "./widgets.js";

const MOST_ON_THE_OVERVIEW = 6;

export async function loadFiles(run, query) {
  const path = query.get("path");
  const [list, opened] = await Promise.all([
    orError(get(`/runs/${run.id}/files`, { q: query.get("q"), page: query.get("page") })),
    path && orError(get(`/runs/${run.id}/file`, { path })),
  ]);
  return { list, opened: opened && { path, ...opened } };
}

export function filesTab({ run, content: { list, opened } }, query) {
  if (list.error) return problem(list.error);
  if (!list.total) return empty("This run has written no files of its own.");
  const box = {
    type: "search",
    class: "grows",
    "aria-label": "Find a file",
    placeholder: "Find a file",
    value: query.get("q") ?? "",
    oninput: (event) => changeSoon({ q: event.target.value || null, page: null }),
  };
  const row = ({ path, size }) =>
    h(
      "tr",
      { class: path === opened?.path && "picked" },
      h("td", { class: "wraps" }, h("a", { href: changed({ path }) }, path)),
      numberCell(size == null ? "link" : bytes(size)),
      h(
        "td",
        { class: "narrow" },
        download("Download", `/runs/${run.id}/file`, { path, download: true }, ""),
      ),
    );
  const pictures = list.files.filter((file) => file.is_picture);
  return [
    toolbar(h("input", box), pager(list, "file")),
    opened && openedFile(run.id, opened),
    list.matching
      ? table("Files", ["Path", numberHeading("Size"), h("td")], list.files.map(row), "files")
      : empty("No file fits."),
    pictures.length > 0 &&
      section(
        "Pictures",
        null,
        gallery(pictures, run.id, (path) => changed({ path })),
      ),
  ];
}

/** A few, for the run's overview. */
export function somePictures(id, { files, matching }) {
  if (!files?.length) return null;
  const target = (path) => address(`/runs/${id}/files`, { path });
  const all = matching > MOST_ON_THE_OVERVIEW && h("a", { href: target(null) }, `All ${matching}`);
  return section("Pictures", all, gallery(files.slice(-MOST_ON_THE_OVERVIEW), id, target));
}

const picture = (id, { path, version }) =>
  h("img", { src: withToken(`/api/runs/${id}/picture`, { path, version }), alt: path, loading: "lazy" });

function gallery(files, id, target) {
  const card = (file) =>
    h(
      "a",
      { class: "card", href: target(file.path), title: file.path, "data-key": file.path },
      picture(id, file),
      h("span", {}, file.path),
    );
  return h("div", { class: "gallery" }, files.map(card));
}

function openedFile(id, file) {
  const { path, text, error } = file;
  return h(
    "figure",
    { class: "card sample opened", "data-key": path },
    toolbar(
      h("figcaption", { class: "grows" }, path),
      !error && download("Download", `/runs/${id}/file`, { path, download: true }),
      h("a", { class: "button", href: changed({ path: null }) }, "Close"),
    ),
    error
      ? problem(error)
      : file.is_picture
        ? picture(id, file)
        : text == null
          ? note("This is neither text nor a picture. Download it to open it.")
          : h("pre", { tabindex: 0 }, text),
    file.is_cut && note("This is only its start. Download it for the rest."),
  );
}
