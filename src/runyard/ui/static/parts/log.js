// <run-log>: shows the end of the log that its model, `{ id, file }`, names, and follows it as it grows.

import { get, pause } from "../lib/api.js";
import { h } from "../lib/dom.js";

const MOST_CHARACTERS = 2_000_000;

class Log extends HTMLElement {
  #pieces = h("span");
  #unfinished = h("span");
  #earlier = h(
    "button",
    { type: "button", hidden: true, onclick: () => this.#showEarlier() },
    "Show earlier lines",
  );
  #screen = h(
    "pre",
    { tabindex: 0, role: "log", "aria-label": "Log", "aria-live": "off" },
    this.#earlier,
    this.#pieces,
    this.#unfinished,
  );
  #end = null;

  connectedCallback() {
    this.replaceChildren(this.#screen);
    this.#follow();
  }

  #get(query) {
    return get(`/runs/${this.model.id}/log`, { file: this.model.file, ...query });
  }

  async #follow() {
    while (this.isConnected) {
      const piece = await this.#get({ after: this.#end }).catch(() => null); // the page itself reports an outage
      if (piece) this.#append(piece);
      await pause(piece?.live ? 1000 : 5000);
    }
  }

  #append(piece) {
    const screen = this.#screen;
    const isAtEnd = screen.scrollHeight - screen.scrollTop - screen.clientHeight < 24;
    if (piece.start !== this.#end) {
      if (!isAtEnd) return; // too much has come to join on; it waits until the reader is done
      this.#pieces.replaceChildren();
    }
    if (piece.text || !this.#pieces.firstChild)
      this.#pieces.append(h("span", { "data-start": piece.start }, piece.text));
    if (this.#unfinished.textContent !== piece.unfinished) this.#unfinished.textContent = piece.unfinished;
    this.#end = piece.end;
    while (isAtEnd && this.#pieces.textContent.length > MOST_CHARACTERS) this.#pieces.firstChild.remove();
    this.#earlier.hidden = this.#start === 0;
    this.classList.toggle("blank", piece.end === 0 && !piece.unfinished);
    if (isAtEnd) screen.scrollTop = screen.scrollHeight;
  }

  get #start() {
    return Number(this.#pieces.firstChild.dataset.start);
  }

  async #showEarlier() {
    const before = this.#start;
    const piece = await this.#get({ before });
    if (before !== this.#start) return;
    const fromEnd = this.#screen.scrollHeight - this.#screen.scrollTop;
    this.#pieces.prepend(h("span", { "data-start": piece.start }, piece.text));
    this.#earlier.hidden = piece.start === 0;
    this.#screen.scrollTop = this.#screen.scrollHeight - fromEnd;
  }
}

customElements.define("run-log", Log);
