// <run-plot>: a chart that tells its values under the pointer, and zooms by dragging.
// Its model is `{ chart, legend, unit, log, span, fromZero, onZoom }`.

import { h, patch } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { drawing, frameOf, lineColour, pointsOf } from "./drawing.js";

const MOST_IN_A_TIP = 10;
const SHORTEST_DRAG = 8; // pixels

class Plot extends HTMLElement {
  #model;
  #frame = null;
  #drawn = null;
  #dragStart = null;
  #overlay = h("div", { class: "overlay" });
  #resizing = new ResizeObserver(() => this.#draw());

  get model() {
    return this.#model;
  }

  set model(model) {
    this.#model = model;
    if (this.isConnected) this.#draw();
  }

  connectedCallback() {
    this.#resizing.observe(this);
    this.onpointerdown = (event) => this.#press(event);
    this.onpointermove = (event) => this.#move(event);
    this.onpointerup = (event) => this.#release(event);
    this.onpointerleave = this.onpointercancel = () => this.#clear();
    this.ondblclick = () => this.#model.onZoom?.(null);
  }

  disconnectedCallback() {
    this.#resizing.disconnect();
  }

  #draw() {
    const size = [this.clientWidth, this.clientHeight];
    const wanted = JSON.stringify([this.#model, size]);
    if (!size[0] || wanted === this.#drawn) return;
    this.#drawn = wanted;
    this.#frame = frameOf(this.#model, ...size);
    this.replaceChildren(drawing(this.#model, this.#frame, ...size), this.#overlay);
  }

  /** In pixels, and across no further than the axes go. */
  #pointer({ clientX, clientY }) {
    const [own, { box }] = [this.getBoundingClientRect(), this.#frame];
    return [Math.min(Math.max(clientX - own.left, box.x), box.x + box.width), clientY - own.top];
  }

  #press(event) {
    if (!this.#frame || event.button !== 0 || event.pointerType === "touch") return; // a finger scrolls
    this.#dragStart = this.#pointer(event)[0];
    this.setPointerCapture(event.pointerId);
  }

  #move(event) {
    if (!this.#frame) return;
    const [x, y] = this.#pointer(event);
    const start = this.#dragStart;
    patch(
      this.#overlay,
      start === null ? this.#tip(x, y) : this.#shade(Math.min(start, x), Math.abs(x - start)),
    );
  }

  #release(event) {
    if (this.#dragStart === null) return;
    const { box, x } = this.#frame;
    const ends = [this.#dragStart, this.#pointer(event)[0]].sort((a, b) => a - b);
    this.#clear();
    if (ends[1] - ends[0] >= SHORTEST_DRAG)
      this.#model.onZoom?.(ends.map((pixel) => x.value((pixel - box.x) / box.width)));
  }

  #clear() {
    this.#dragStart = null;
    patch(this.#overlay);
  }

  #shade(left, width) {
    const { y, height } = this.#frame.box;
    return h("div", {
      class: "shade",
      style: `left: ${left}px; width: ${width}px; top: ${y}px; height: ${height}px`,
    });
  }

  /** The points nearest to the pointer across, and among many lines those nearest to it in height. */
  #tip(x, y) {
    const { chart, legend, unit, log } = this.#model;
    const { across, down } = this.#frame;
    const away = ([at]) => Math.abs(across(at) - x);
    const nearest = chart.lines
      .map(({ entry, trace }) => ({ entry, points: pointsOf(trace, log) }))
      .filter(({ points }) => points.length)
      .map(({ entry, points }) => ({ entry, point: points.reduce((a, b) => (away(b) < away(a) ? b : a)) }));
    const least = Math.min(...nearest.map(({ point }) => away(point)));
    const shown = nearest
      .filter(({ point }) => away(point) <= least + SHORTEST_DRAG)
      .sort((a, b) => Math.abs(down(a.point[1]) - y) - Math.abs(down(b.point[1]) - y))
      .slice(0, MOST_IN_A_TIP);
    if (!shown.length) return null;
    const at = shown[0].point[0];
    const side = x > this.clientWidth / 2 ? `right: ${this.clientWidth - x + 12}px` : `left: ${x + 12}px`;
    const row = ({ entry, point }) =>
      h(
        "div",
        {},
        h("i", { style: lineColour(entry) }),
        h("b", {}, number(point[1], 5)),
        " ",
        legend[entry].label,
      );
    return [
      this.#shade(across(at), 1),
      h(
        "div",
        { class: "tip card", style: side },
        h("div", { class: "muted" }, `${unit.name} ${number(at / unit.size, 6)}`),
        shown.sort((a, b) => b.point[1] - a.point[1]).map(row),
      ),
    ];
  }
}

customElements.define("run-plot", Plot);
