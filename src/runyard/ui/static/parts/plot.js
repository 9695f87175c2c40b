// <run-plot>: draws the Plotly figure of its model, `{ figure, onZoom }`.

const QUIET_MILLISECONDS = 1500;

let plotly = null;
let queue = Promise.resolve();

/** The script is large, so no page waits for it before it has to draw. A report already holds it. */
export function loadPlotly() {
  plotly ??= new Promise((resolve, reject) => {
    if (window.Plotly) return resolve();
    const onerror = () => {
      plotly = null;
      reject(new Error("Plotly could not be loaded."));
    };
    document.head.append(
      Object.assign(document.createElement("script"), { src: "/plotly.js", onload: resolve, onerror }),
    );
  });
  return plotly;
}

/** Running the script stalls the page for a moment, so it is done ahead, while the user only reads. */
export function loadPlotlyWhenQuiet() {
  let timer;
  const wait = () => {
    clearTimeout(timer);
    if (!plotly) timer = setTimeout(loadPlotly, QUIET_MILLISECONDS);
  };
  for (const kind of ["keydown", "pointerdown", "wheel"]) addEventListener(kind, wait, { passive: true });
  wait();
}

class Plot extends HTMLElement {
  #model;
  #drawn = null;
  #resizing = new ResizeObserver(() => this.#drawSoon());

  set model(model) {
    this.#model = model;
    if (this.isConnected) this.#drawSoon();
  }

  connectedCallback() {
    this.#resizing.observe(this);
    this.#drawSoon();
  }

  disconnectedCallback() {
    this.#resizing.disconnect();
    if (this.#drawn) Plotly.purge(this.firstChild);
    this.#drawn = null;
  }

  /** One at a time, with a pause between, so that many charts never freeze the page. */
  #drawSoon() {
    queue = queue
      .then(loadPlotly)
      .then(() => this.#draw())
      .catch(reportError);
  }

  async #draw() {
    const { figure } = this.#model;
    const size = { width: this.clientWidth, height: this.clientHeight };
    const wanted = JSON.stringify([figure, size]);
    if (!size.width || wanted === this.#drawn) return;
    const isNew = !this.#drawn;
    if (isNew) this.replaceChildren(document.createElement("div"));
    this.#drawn = wanted;
    const { data, layout, config } = JSON.parse(wanted)[0]; // a copy, since Plotly writes into it
    const chart = await Plotly.react(this.firstChild, data, { ...layout, ...size }, config);
    if (isNew && this.isConnected) chart.on("plotly_relayout", (event) => this.#zoomed(event));
    await new Promise((resolve) => setTimeout(resolve));
  }

  #zoomed(event) {
    if (event["xaxis.autorange"]) this.#model.onZoom?.(null);
    else if ("xaxis.range[0]" in event || "xaxis.range[1]" in event)
      this.#model.onZoom?.(this.firstChild.layout.xaxis.range);
  }
}

customElements.define("run-plot", Plot);
