// Turns a chart of the server's into a Plotly figure.

import { colour } from "../lib/theme.js";

const COLOURS = 10;
const DASHES = ["solid", "dash", "dashdot"];
const FEW_POINTS = 30;
const MOST_IN_ONE_TOOLTIP = 10;

export const lineColour = (entry) => `line-${entry % COLOURS}`;
export const lineDash = (entry) => DASHES[Math.floor(entry / COLOURS) % DASHES.length];

/** Plotly reads some markup in its labels. */
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export function figure(chart, legend, unit, { log, span }) {
  const axis = {
    gridcolor: colour("grid"),
    linecolor: colour("border"),
    zeroline: false,
    automargin: true,
    exponentformat: "B",
  };
  return {
    data: chart.lines.flatMap((line) => traces(line, legend[line.entry].label, unit.size)),
    layout: {
      margin: { l: 48, r: 14, t: 10, b: 40 },
      paper_bgcolor: colour("surface"),
      plot_bgcolor: colour("surface"),
      font: { color: colour("muted"), family: colour("font"), size: 11 },
      showlegend: false,
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger needs to scroll
      hovermode: chart.lines.length <= MOST_IN_ONE_TOOLTIP ? "x unified" : "closest",
      hoverlabel: {
        bgcolor: colour("surface"),
        bordercolor: colour("border"),
        font: { color: colour("text"), size: 12 },
      },
      modebar: { bgcolor: "transparent", color: colour("muted"), activecolor: colour("accent") },
      xaxis: {
        ...axis,
        title: { text: unit.name, standoff: 6, font: { size: 11 } },
        hoverformat: ",.8~r",
        spikecolor: colour("muted"),
        spikethickness: -1,
        ...(span ? { range: span.map((x) => x / unit.size) } : { autorange: true }),
      },
      yaxis: {
        ...axis,
        type: log ? "log" : "linear",
        minorloglabels: "complete",
        fixedrange: true,
        ...smallNumbers(chart),
      },
      annotations: chart.lines.flatMap((line) => gapMarks(line, unit.size)),
    },
    config: {
      displaylogo: false,
      showTips: false,
      doubleClick: "autosize",
      modeBarButtons: [["toImage"]],
      toImageButtonOptions: { filename: chart.metric.replace(/\W+/g, "-"), scale: 2 },
    },
  };
}

/** A learning rate reads better as 3e-4 than as 300μ. */
function smallNumbers({ lines }) {
  const isSmall = lines.some(({ trace }) => trace.y.some((y) => y && Math.abs(y) < 1e-3));
  return isSmall ? { exponentformat: "e" } : {};
}

function traces({ entry, trace, raw, band, trunk, branch }, label, unit) {
  const color = colour(lineColour(entry));
  const found = [];
  const add = ({ x }, y, style) =>
    found.push({
      x: x.map((at) => at / unit),
      y,
      uid: `-${entry}-${found.length}`,
      mode: "lines",
      hoverinfo: "skip",
      ...style,
    });
  if (band) {
    add(band, band.low, { line: { width: 0 } });
    add(band, band.high, { line: { width: 0 }, fill: "tonexty", fillcolor: `${color}2e` });
  }
  if (raw && !band) add(raw, raw.y, { line: { color: `${color}40`, width: 1 } });
  if (trunk) add(trunk, trunk.y, { line: { color: `${color}a0`, width: 1.5, dash: "dot" } });
  add(trace, trace.y, {
    name: asText(label.length > 60 ? `${label.slice(0, 60)}…` : label),
    mode: trace.x.length < FEW_POINTS ? "lines+markers" : "lines",
    line: { color, width: 1.75, dash: lineDash(entry) },
    marker: { size: 4 },
    hoverinfo: "all",
    hovertemplate: "<b>%{y:.5~g}</b>  %{fullData.name}<extra></extra>",
  });
  if (branch) {
    add({ x: [branch[0]] }, [branch[1]], {
      mode: "markers",
      marker: { size: 8, color: colour("surface"), line: { color, width: 2 } },
    });
  }
  return found;
}

function gapMarks({ entry, gaps }, unit) {
  const font = { color: colour(lineColour(entry)), size: 14 };
  return gaps.map((x) => ({
    x: x / unit,
    y: 1,
    yref: "paper",
    text: "×",
    hovertext: "NaN or infinite",
    font,
    showarrow: false,
  }));
}
