// The line charts. Each draws at most a few points for each pixel, and more detail on a zoom.

const TITLES = {
  loss: "Loss",
  norm: "Gradient norm",
  losses: "Each loss",
  lr: "Learning rate",
  peaks: "Peaks that grew most",
  weight_norms: "Weights' norms that grew most",
  noise_scale: "Noise scale",
  batch_norms: "Micro-batches' norms",
  clipped: "Updates clipped, %",
  loss_scale: "Loss scale",
  weight: "Weight of a window",
  epoch: "Epoch",
  seconds: "Seconds per update",
};
const MAIN_CHARTS = ["loss", "norm"];
const LOGARITHMIC = ["norm", "batch_norms", "loss_scale", "peaks", "weight_norms"];
const DASHES = [["solid", "━"], ["dot", "┈"], ["dash", "╌"], ["dashdot", "╍"]];
const MIN_TREND_POINTS = 15;
const LAST_POINTS = 9; // their median is where a line ends
const FARTHEST = 1e6; // unless outliers are fitted, a norm's axis ends this far from the median

function decoded({ dx, y }) {
  let step = 0;
  return { x: dx.map((difference) => (step += difference)), y };
}

function makeCharts() {
  const charts = new Map();
  runs.forEach((run, index) => {
    run.index = index;
    for (const curve of run.curves) {
      if (!charts.has(curve.chart)) charts.set(curve.chart, { id: curve.chart, lines: [] });
      const trend = curve.trend && decoded(curve.trend);
      charts.get(curve.chart).lines.push({ run, name: curve.name, ...decoded(curve), trend });
    }
  });
  if (!charts.has("norm")) charts.set("norm", { id: "norm", lines: [] }); // it holds the marks
  // The user's own numbers come after the learning rate.
  const ids = Object.keys(TITLES);
  const place = ({ id }) => (ids.includes(id) ? ids.indexOf(id) : ids.indexOf("lr") + 0.5);
  return [...charts.values()].sort((a, b) => place(a) - place(b)).map(addChart);
}

function addChart(chart) {
  const title = TITLES[chart.id] ?? chart.lines[0].name;
  chart.names = [...new Set(chart.lines.map((line) => line.name))];
  chart.plot = element("div", { className: "plot", role: "img", ariaLabel: `${title} by update` });
  chart.plot.dataset.chart = chart.id;
  chart.key = element("div", { className: "key" });
  chart.button = element("button", { title: "Logarithmic axis" }, "log");
  chart.button.onclick = () => change(() => (view.logarithmic[chart.id] = !isLogarithmic(chart)));
  const about = element("div", { className: "about" }, element("h2", {}, title));
  about.append(chart.button, chart.key);
  const section = byId(MAIN_CHARTS.includes(chart.id) ? "main-charts" : "more-charts");
  section.append(element("div", { className: "chart" }, about, chart.plot));
  return chart;
}

function isLogarithmic({ id, lines }) {
  const positive = () => lines.some((line) => line.y.some((value) => value > 0));
  return view.logarithmic[id] ?? (LOGARITHMIC.includes(id) && positive());
}

// The points in view and one beyond each end, thinned to the extremes of each of `columns`.
function inView({ x, y }, columns) {
  const [low, high] = visibleRange();
  const start = Math.max(0, bisect(x, low) - 1);
  const end = Math.min(x.length, bisect(x, high) + 1);
  const size = Math.ceil((end - start) / columns);
  if (size <= 2) return { x: x.slice(start, end), y: y.slice(start, end) };
  const kept = new Set([start]);
  for (let first = start; first < end; first += size) {
    let [least, greatest] = [first, first];
    for (let i = first; i < Math.min(first + size, end); i++) {
      if (y[i] === null) continue;
      if (y[least] === null || y[i] < y[least]) least = i;
      if (y[greatest] === null || y[i] > y[greatest]) greatest = i;
    }
    kept.add(Math.min(least, greatest)).add(Math.max(least, greatest));
  }
  const positions = [...kept.add(end - 1)];
  return { x: positions.map((i) => x[i]), y: positions.map((i) => y[i]) };
}

// With one run a colour tells the lines of a chart apart. With several it tells the runs apart.
function lineStyle(chart, line) {
  const place = chart.names.indexOf(line.name);
  if (runs.length > 1) {
    const [dash, sign] = DASHES[place % DASHES.length];
    return { color: color(line.run.index), dash, sign, keyColor: css("soft") };
  }
  const own = chart.id === "norm" ? [color(0), color(2)][place] : color(place);
  return { color: own, dash: "solid", sign: "━", keyColor: own };
}

function lineTraces(chart, line, logarithmic) {
  const { color: lineColor, dash } = lineStyle(chart, line);
  const points = inView(line, chart.plot.clientWidth / 2);
  const trend = line.trend && inView(line.trend, Infinity);
  const hasTrend = trend && trend.x.length >= MIN_TREND_POINTS;
  const label = [runs.length > 1 && line.run.name, line.name].filter(Boolean).join(", ");
  const y = logarithmic ? points.y.map((value) => (value > 0 ? value : null)) : points.y;
  const traces = [
    {
      x: points.x,
      y,
      mode: "lines",
      line: { color: lineColor, dash, width: hasTrend ? 1 : 1.4, simplify: false },
      opacity: hasTrend ? 0.35 : 1,
      hovertemplate: `${plain(label)}: <b>%{y:.5~g}</b><extra></extra>`,
    },
  ];
  // Few points get a dot each, as does one between two gaps, which has no line to show it.
  const dots = [...y.keys()].filter((i) => y.length <= 40 || (y[i - 1] ?? y[i + 1] ?? null) === null);
  if (dots.some((i) => y[i] !== null)) {
    const places = { x: dots.map((i) => points.x[i]), y: dots.map((i) => y[i]) };
    traces.push({ ...places, mode: "markers", marker: { color: lineColor, size: 4 }, hoverinfo: "skip" });
  }
  if (hasTrend) traces.push({ ...trend, mode: "lines", line: { color: lineColor, width: 2 }, hoverinfo: "skip" });
  return traces;
}

// The ends of the value axis, in its own units. One wild value must not flatten the rest.
function valueRange(chart, traces, logarithmic) {
  const [first, last] = visibleRange();
  const seen = (trace) => trace.y.filter((y, i) => y !== null && trace.x[i] >= first && trace.x[i] <= last);
  const own = traces.some((trace) => seen(trace).length) ? traces.map(seen) : traces.map((t) => t.y);
  const scaled = (values) =>
    values.filter((y) => y !== null && (!logarithmic || y > 0)).map(logarithmic ? Math.log10 : Number);
  const values = scaled(own.flat()).sort((a, b) => a - b);
  if (!values.length) return [0, 1];
  let [low, high] = [values[0], values.at(-1)];
  const quantile = (share) => values[Math.round(share * (values.length - 1))];
  if (!view.outliers && chart.id === "norm" && logarithmic) {
    const reach = Math.log10(FARTHEST);
    [low, high] = [Math.max(low, quantile(0.5) - reach), Math.min(high, quantile(0.5) + reach)];
  } else if (!view.outliers && chart.id !== "norm") {
    // A loss starts high and may end so, and neither is an outlier. The last few values of a
    // long line are, if they explode.
    const last = (y) => {
      const tail = y.filter((value) => value !== null).slice(y.length > 40 ? -LAST_POINTS : -1);
      return tail.sort((a, b) => a - b)[tail.length >> 1];
    };
    const ends = scaled(own.flatMap((y) => [y[0] ?? null, last(y) ?? null]));
    const [bottom, top] = [Math.min(quantile(0.03), ...ends), Math.max(quantile(0.97), ...ends)];
    const span = top - bottom;
    if (span > 0 && high > top + 2 * span) high = top + span / 4;
    if (span > 0 && low < bottom - 2 * span) low = bottom - span / 4;
  }
  const room = (high - low || (logarithmic ? 2 : Math.abs(high) || 1)) * 0.06;
  return [low - room, high + room * (chart.id === "norm" ? 2 : 1)];
}

function drawKey(chart, kinds) {
  const entry = (sign, signColor, name) =>
    element("span", {}, element("i", { style: `color:${signColor}` }, sign), name);
  const lines = chart.names.map((name) => {
    const { sign, keyColor } = lineStyle(chart, chart.lines.find((line) => line.name === name));
    return entry(sign, keyColor, name);
  });
  chart.key.replaceChildren(
    ...(lines.length > 1 ? lines : []),
    ...kinds.map((kind) => entry(MARKS[kind].sign, css(runs.length > 1 ? "soft" : kind), kind)),
  );
}

function drawChart(chart) {
  const logarithmic = isLogarithmic(chart);
  const shown = chart.lines.filter((line) => visibleRuns().includes(line.run));
  // The norm is drawn last, so that what the rules left shows only where it differs.
  if (chart.id === "norm") shown.reverse();
  const traces = shown.flatMap((line) => lineTraces(chart, line, logarithmic));
  const range = valueRange(chart, traces.filter((trace) => trace.hovertemplate), logarithmic);
  const marks = chart.id === "norm" ? placeMarks(chart.plot, range, logarithmic) : [];
  chart.button.ariaPressed = logarithmic;
  drawKey(chart, Object.keys(MARKS).filter((kind) => marks.some((mark) => mark.kind === kind)));

  const layout = baseLayout(chart.plot, parseInt(css("axis")));
  layout.hovermode = "x unified";
  Object.assign(layout.xaxis, { spikecolor: css("soft"), spikethickness: -2, spikedash: "solid" });
  const decades = range[1] - range[0];
  layout.yaxis = {
    type: logarithmic ? "log" : "linear",
    range,
    fixedrange: true,
    nticks: 5,
    minorloglabels: "complete",
    // Left to itself, Plotly labels every digit of a decade, and the labels overlap.
    ...(logarithmic && decades > 0.6 && decades < 2 && { dtick: "D2" }),
    exponentformat: range[1] > (logarithmic ? 3 : 1e3) && range[0] >= 0 ? "SI" : "e",
    gridcolor: css("rule"),
    zeroline: false,
  };
  layout.annotations = [];
  for (const run of visibleRuns()) {
    const [low, high] = visibleRange();
    const starts = run.starts.filter(([step]) => step > low && step < high);
    for (const [step, text] of starts) {
      layout.shapes.push(verticalLine(step, runs.length > 1 ? color(run.index) : css("soft"), "dash"));
      if (chart !== charts[0] || starts.length > 5) continue;
      layout.annotations.push({ x: step, xanchor: "left", yref: "paper", y: 1, text, showarrow: false });
    }
  }
  chart.marks = marks;
  drawPlot(chart.plot, [...traces, ...markTraces(marks)], layout, (click) => {
    chooseNear(chart.plot, click, chart.id === "norm" ? chart.marks : eventsInView(visibleRuns()));
  });
}
