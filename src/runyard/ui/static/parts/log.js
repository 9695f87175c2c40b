// <run-log>: the log that its model, `{ id, file, line }`, names: around that line, else its end as it grows.

import { changed } from "../lib/address.js";
import { get, orError, pause } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { problem } from "./widgets.js";

const MOST_PIECES = 10; // while it follows
const LINES_ABOVE = 200;

class Log extends HTMLElement {
  #model;
  #pieces = []; // each the server's answer, with its element
  #rows = h("div", { class: "rows" });
  #earlier = h(
    "button",
    { type: "button", hidden: true, onclick: () => this.#showEarlier() },
    "Show earlier lines",
  );
  #later = h(
    "button",
    { type: "button", hidden: true, onclick: () => this.#showLater() },
    "Show later lines",
  );
  #trouble = h("div");
  #screen = h(
    "pre",
    { tabindex: 0, role: "log", "aria-label": "Log", "aria-live": "off" },
    this.#earlier,
    this.#rows,
    this.#later,
  );

  set model(model) {
    const isAnotherLine = this.#model?.line !== model.line;
    this.#model = model;
    if (!this.isConnected || !isAnotherLine) return;
    if (!model.line || !this.#mark()) this.#follow();
  }

  connectedCallback() {
    this.replaceChildren(this.#trouble, this.#screen);
    this.#follow();
  }

  /** Gives nothing if the server does not answer, which the page itself reports. */
  async #get(query) {
    const { id, file } = this.#model;
    const piece = await orError(get(`/runs/${id}/log`, { file, ...query })).catch(() => null);
    patch(this.#trouble, piece?.error && problem(piece.error));
    return piece?.error ? null : piece;
  }

  async #follow() {
    const pieces = (this.#pieces = []);
    const { line } = this.#model;
    while (this.isConnected && pieces === this.#pieces) {
      const last = pieces.at(-1);
      const start = line && Math.max(1, line - LINES_ABOVE);
      const piece = await this.#get(last ? { first: last.first, size: last.size } : { first: start });
      if (pieces !== this.#pieces) return;
      if (piece?.rows && last === pieces.at(-1)) {
        const follows = last ? last.next > last.lines && this.#isAtEnd : !line;
        this.#replaceLast(piece);
        if (!last && line) this.#mark();
        if (follows) await this.#catchUp();
      }
      await pause(piece?.live ? 1000 : 5000);
    }
  }

  get #isAtEnd() {
    const screen = this.#screen;
    return screen.scrollHeight - screen.scrollTop - screen.clientHeight < 24;
  }

  /** The last piece is asked for again as a whole, since a progress bar redraws lines that were shown. */
  #replaceLast(piece) {
    const element = this.#pieces.pop()?.element ?? h("div");
    patch(
      element,
      piece.rows.map((row) => this.#row(row)),
    );
    this.#pieces.push({ ...piece, element });
    if (!element.isConnected) this.#rows.replaceChildren(element);
    this.#settle();
  }

  async #catchUp() {
    const pieces = this.#pieces;
    const { first, next, lines } = pieces.at(-1);
    if (lines - next > MOST_PIECES * (next - first)) {
      const end = await this.#get({});
      if (!end || pieces !== this.#pieces) return;
      pieces.length = 0;
      this.#replaceLast(end);
    }
    for (let more = MOST_PIECES; more > 0 && !this.#later.hidden; more--) await this.#showLater();
    if (pieces !== this.#pieces) return;
    while (pieces.length > MOST_PIECES) pieces.shift().element.remove();
    this.#settle();
    this.#screen.scrollTop = this.#screen.scrollHeight;
  }

  async #showLater() {
    const last = this.#pieces.at(-1);
    const piece = last && (await this.#get({ first: last.next }));
    if (!piece || last.element !== this.#pieces.at(-1)?.element) return;
    this.#pieces.push(this.#drawn(piece));
    this.#rows.append(this.#pieces.at(-1).element);
    this.#settle();
  }

  async #showEarlier() {
    const [first] = this.#pieces;
    const piece = first && (await this.#get({ before: first.first }));
    if (!piece || first.element !== this.#pieces[0]?.element) return;
    const fromEnd = this.#screen.scrollHeight - this.#screen.scrollTop;
    this.#pieces.unshift(this.#drawn(piece));
    this.#rows.prepend(this.#pieces[0].element);
    this.#settle();
    this.#screen.scrollTop = this.#screen.scrollHeight - fromEnd;
  }

  #drawn(piece) {
    return {
      ...piece,
      element: h(
        "div",
        {},
        piece.rows.map((row) => this.#row(row)),
      ),
    };
  }

  /** The number is drawn by the style sheet, so that copied text is without it. */
  #row([line, text]) {
    const href = changed({ file: this.#model.file, line });
    return h(
      "div",
      { class: line === this.#model.line && "marked", "data-line": line },
      h("a", { href, "data-number": line, tabindex: -1, "aria-hidden": "true" }),
      text,
    );
  }

  #settle() {
    const last = this.#pieces.at(-1);
    this.#earlier.hidden = this.#pieces[0].first <= 1;
    this.#later.hidden = last.next > last.lines;
    this.classList.toggle("blank", last.size === 0);
    this.style.setProperty("--digits", String(last.lines).length);
  }

  /** Brings the model's line into view, or the nearest if a bar has drawn over it. False if it is not here. */
  #mark() {
    const { line } = this.#model;
    const piece = this.#pieces.find(
      ({ first, next, lines }) => first <= line && (line < next || next > lines),
    );
    if (!piece?.rows.length) return false;
    const away = (row) => Math.abs(row.dataset.line - line);
    const row = [...piece.element.children].reduce((a, b) => (away(b) < away(a) ? b : a));
    this.querySelector(".marked")?.classList.remove("marked");
    row.classList.add("marked");
    const [screen, above] = [this.#screen, row.offsetTop - this.#screen.scrollTop];
    if (above < 0 || above > screen.clientHeight - 40)
      screen.scrollTop = row.offsetTop - screen.clientHeight / 3;
    return true;
  }
}

customElements.define("run-log", Log);
