// The address holds all of a view's state, so that any view can be reloaded or sent to someone.

export const isReport = "report" in document.body.dataset;
export const parameters = () => new URLSearchParams(location.search);

/** In a report, by run: the place that tells most about it. A run that is not there gets no link. */
export const anchors = new Map();
export const runAddress = (id) => (isReport ? anchors.get(id) : `/runs/${id}`);

/** A value that is a list repeats its name, and one that is null or false is left out. */
export function address(path, changes, base = "") {
  const query = new URLSearchParams(base);
  for (const [name, value] of Object.entries(changes)) {
    query.delete(name);
    for (const item of [value].flat())
      if (item != null && item !== false) query.append(name, item === true ? 1 : item);
  }
  const text = query.toString().replaceAll("%2C", ",").replaceAll("%2F", "/");
  return text ? `${path}?${text}` : path;
}

export const changed = (changes) => address(location.pathname, changes, location.search);

/** Where a group of runs leads: to the run itself, or to the curves of several. */
export function groupAddress(ids) {
  return ids.length === 1 || isReport ? runAddress(ids[0]) : address("/curves", { runs: ids.join(",") });
}

export function go(target, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", target);
  dispatchEvent(new Event("popstate"));
}

export const change = (changes, options) => go(changed(changes), options);

/** For typing and sliding, which should neither fill the history nor ask the server at every stroke. */
export function changeSoon(changes) {
  const path = location.pathname;
  clearTimeout(changeSoon.timer);
  changeSoon.timer = setTimeout(() => path === location.pathname && change(changes, { replace: true }), 150);
}
