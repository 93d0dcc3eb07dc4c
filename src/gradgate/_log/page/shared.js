// The data, the state of the view, and what all parts of the page use.
"use strict";

const byId = (id) => document.getElementById(id);
const { runs, watching, written } = JSON.parse(byId("data").textContent);
const COLORS = 8;
const WHOLE = [
  Math.min(...runs.map((run) => run.range[0])) - 0.5,
  Math.max(...runs.map((run) => run.range[1])) + 0.5,
];
// On a touch screen a drag must scroll the page, so the buttons zoom.
const TOUCH = matchMedia("(pointer: coarse)").matches;
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };
const MARGIN = { t: 8, r: 8, b: 22 };

// All that the reader has chosen. It is plain data, so that a live page keeps it over a reload.
const view = {
  range: null,
  hiddenRuns: [],
  logarithmic: {},
  outliers: false,
  heatRun: 0,
  heatKind: "norms",
  unfolded: {},
  selected: null,
};

const visibleRange = () => view.range ?? WHOLE;
const visibleRuns = () => runs.filter((run) => !view.hiddenRuns.includes(run.name));
const css = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const color = (index) => css(`run-${index % COLORS}`);
const grouped = new Intl.NumberFormat("en-US").format;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function figure(value, digits = 4) {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size >= 1000 && size < 1e6) return grouped(Math.round(value));
  const short = Number(value.toPrecision(digits));
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? short.toExponential() : String(short);
}

// Text from a log enters the page only as a text node, here, or through `plain`.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

// An explanation quotes code in backticks.
const withCode = (text) =>
  text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? element("code", {}, part) : part));

// Plotly reads tags and entities in its labels.
const plain = (text) => text.replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);

// The first position in a sorted array whose value is at least `value`.
function bisect(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

function verticalLine(step, lineColor, dash) {
  const line = { color: lineColor, width: 1, dash };
  return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line };
}

// What the layouts of all plots share: the axis of steps, the theme and the chosen update.
function baseLayout(plot, left) {
  const [low, high] = visibleRange();
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: css("soft") };
  return {
    width: plot.clientWidth,
    height: plot.clientHeight,
    margin: { ...MARGIN, l: left },
    font,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    dragmode: TOUCH ? false : "zoom",
    hoverlabel: {
      bgcolor: css("paper"),
      bordercolor: css("soft"),
      font: { ...font, size: 12, color: css("ink") },
      align: "left",
    },
    shapes: view.selected ? [verticalLine(view.selected.step, css("ink"), "dot")] : [],
    xaxis: {
      type: "linear",
      range: [low, high],
      ...(high - low < 12 && { dtick: high - low < 6 ? 1 : 2 }),
      nticks: Math.max(3, Math.floor(plot.clientWidth / 90)),
      tickformat: ",d",
      hoverformat: ",d",
      tickangle: 0,
      gridcolor: css("rule"),
      zeroline: false,
    },
  };
}

// Draw, and on the first time link the plot's zoom to the others'.
function drawPlot(plot, traces, layout, onClick) {
  const isNew = !plot.on;
  Plotly.react(plot, traces, layout, CONFIG);
  if (!isNew) return;
  plot.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) zoomTo(plot.layout.xaxis.range);
  });
  plot.on("plotly_doubleclick", () => zoomTo(null));
  plot.on("plotly_click", onClick);
}
