// The heat map of layers against updates, whose rows fold by module.

const HEAT_KINDS = {
  norms: {
    title: "Gradient norm, against its usual",
    range: [-1, 1],
    ends: ["a tenth", "ten times"],
    zero: "no gradient",
    nonfinite: "NaN or inf",
    colors: () => ["low", "usual", "high"].map(css),
  },
  ratios: {
    title: "Update ÷ weights",
    range: [-6, -1],
    ends: ["1e-6", "0.1"],
    zero: "did not move",
    nonfinite: "moved from 0, or NaN",
    colors: () => ["#3b2a7a", "#2c6f9e", "#22a884", "#9bd93c", "#fde725"],
  },
};
const ROW_HEIGHT = TOUCH ? 24 : 17;
const FIRST_ROWS = 26; // modules start unfolded as far as this many rows allow
const LEAST_HEIGHT = 80; // Plotly leaves out a tooltip that is higher than its plot
const COLUMN_PIXELS = 3;
const MOST_CELLS = 40000;

// The inverse of `_codes` in heat.py. NaN is no record, and Infinity is NaN or inf.
function heatValues(map) {
  if (!map.values) {
    const bytes = atob(map.codes);
    map.values = Float64Array.from({ length: bytes.length / 2 }, (_, i) => {
      const code = bytes.charCodeAt(2 * i) + 256 * bytes.charCodeAt(2 * i + 1);
      return code === 0 ? NaN : code === 1 ? 0 : code === 65535 ? Infinity : 2 ** ((code - 32768) / 256);
    });
  }
  return map.values;
}

// The tree of modules. One with a single child is joined with it. Those that hold a tensor
// which a finding has `noted` start unfolded.
function moduleTree(names, noted) {
  const branch = (label, path) => ({ label, path, tensors: [], byLabel: new Map() });
  const root = branch("", "");
  names.forEach((name, tensor) => {
    let node = root;
    const parts = name.split(".");
    parts.forEach((label, depth) => {
      const key = depth === parts.length - 1 ? tensor : label;
      if (!node.byLabel.has(key)) node.byLabel.set(key, branch(label, parts.slice(0, depth + 1).join(".")));
      node = node.byLabel.get(key);
      node.tensors.push(tensor);
    });
  });
  const joined = ({ label, path, tensors, byLabel }) => {
    const children = [...byLabel.values()].map(joined);
    const startsUnfolded = noted.some((name) => name.startsWith(`${path}.`));
    if (children.length !== 1) return { label, path, tensors, children, startsUnfolded };
    return { ...children[0], label: `${label}.${children[0].label}` };
  };
  const tops = [...root.byLabel.values()].map(joined);

  // Unfold level by level, for as long as the rows are few. A list of blocks is always unfolded.
  let [level, rows] = [tops, tops.length];
  while (level.length) {
    const children = level.flatMap((node) => node.children);
    const isOnlyChoice = level.filter((node) => node.children.length).length === 1 || rows < 8;
    if (rows + children.length > FIRST_ROWS * (isOnlyChoice ? 4 : 1)) break;
    for (const node of level) node.startsUnfolded = true;
    [level, rows] = [children, rows + children.length];
  }
  return tops;
}

const isUnfolded = (node) => view.unfolded[`.${node.path}`] ?? view.unfolded.all ?? node.startsUnfolded;

function unfoldedRows(nodes, depth = 0) {
  return nodes.flatMap((node) => [
    { node, depth },
    ...(isUnfolded(node) ? unfoldedRows(node.children, depth + 1) : []),
  ]);
}

// A module's value in one record: its tensors' joint norm, or the median of their update ratios.
function moduleValue(values, offset, tensors, kind) {
  if (kind === "norms") {
    return Math.sqrt(tensors.reduce((sum, tensor) => sum + values[offset + tensor] ** 2, 0));
  }
  const known = tensors.map((tensor) => values[offset + tensor]).filter((value) => !Number.isNaN(value));
  return known.sort((a, b) => a - b)[(known.length - 1) >> 1] ?? NaN;
}

// For each column on the screen, the records that it shows. A peak covers only its own column,
// and an ordinary record all up to the next.
function heatColumns(map, run, most) {
  const first = Math.max(Math.round(visibleRange()[0]), run.range[0]);
  const last = Math.min(Math.ceil(visibleRange()[1] - 0.5), run.range[1]);
  const size = Math.max(1, Math.ceil((last - first + 1) / most));
  const columns = [];
  const order = map.steps.map((_, i) => i).sort((a, b) => map.steps[a] - map.steps[b]);
  let [next, latest] = [0, null];
  for (let start = first; start <= last; start += size) {
    const [ordinary, peaks] = [[], []];
    for (; next < order.length && map.steps[order[next]] < start + size; next++) {
      const record = order[next];
      if (!map.peaks[record]) latest = record;
      if (map.steps[record] >= start) (map.peaks[record] ? peaks : ordinary).push(record);
    }
    const records = peaks.length ? peaks : ordinary.length || latest === null ? ordinary : [latest];
    columns.push({ start, end: Math.min(start + size, last + 1), records, isPeak: peaks.length > 0 });
  }
  return columns;
}

function heatCell(run, kind, node, { records, isPeak }) {
  const map = run.heat.maps[kind];
  const values = records.map((i) => moduleValue(heatValues(map), i * run.heat.names.length, node.tensors, kind));
  if (!values.length) return { value: NaN };
  // Among ordinary records, one far above the usual is shown in place of their mean.
  const greatest = Math.max(...values);
  const standsOut = isPeak || (kind === "norms" && greatest > 4 * node.usual);
  if (standsOut || values.length === 1) {
    const record = records[Math.max(0, values.indexOf(greatest))];
    return { value: greatest, when: `update ${grouped(map.steps[record])}` };
  }
  const known = values.filter((value) => !Number.isNaN(value));
  const [from, to] = [records[0], records.at(-1)].map((i) => grouped(map.steps[i]));
  return { value: known.reduce((a, b) => a + b, 0) / known.length, when: `mean of updates ${from} to ${to}` };
}

function heatTraces(run, kind, rows, columns) {
  const { range, zero, nonfinite, colors } = HEAT_KINDS[kind];
  const [shades, flags, texts] = [[], [], []];
  for (const { node } of rows) {
    node.usual ??= Math.hypot(...node.tensors.map((tensor) => run.heat.usual[tensor]));
    const cells = columns.map((column) => heatCell(run, kind, node, column));
    const shade = (value) => clamp(Math.log10(kind === "norms" ? value / node.usual : value), ...range);
    const words = (value) => {
      if (value === 0 || value === Infinity) return value ? nonfinite : zero;
      if (kind === "norms") return `norm ${figure(value, 2)}, ${figure(Number((value / node.usual).toPrecision(2)))}× its usual`;
      return `${node.tensors.length > 1 ? "median " : ""}update ÷ weights ${figure(value, 2)}`;
    };
    const name = `<b>${plain(node.path)}</b>`;
    shades.push(cells.map(({ value }) => (value > 0 && value < Infinity ? shade(value) : null)));
    flags.push(cells.map(({ value }) => (value === 0 ? 0 : value === Infinity ? 1 : null)));
    texts.push(cells.map(({ value, when }) => (Number.isNaN(value) ? "" : `${name}<br>${when}<br>${words(value)}`)));
  }
  const scale = (list) => list.map((own, i) => [i / (list.length - 1), own]);
  const shared = {
    type: "heatmap",
    x: [...columns.map(({ start }) => start - 0.5), columns.at(-1).end - 0.5],
    y: [...rows.keys(), rows.length],
    text: texts,
    ygap: 1,
    showscale: false,
    hoverongaps: false,
    hovertemplate: "%{text}<extra></extra>",
  };
  return [
    { ...shared, z: shades, zmin: range[0], zmax: range[1], colorscale: scale(colors()) },
    { ...shared, z: flags, zmin: 0, zmax: 1, colorscale: scale([css("zero"), css("nonfinite")]) },
  ];
}

function drawHeatControls(run, kind, rows) {
  const fill = (select, options, chosen) => {
    select.replaceChildren(...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
  };
  fill(byId("heat-run"), runs.filter((own) => own.heat).map((own) => [own.index, own.name]), run.index);
  fill(byId("heat-kind"), Object.keys(run.heat.maps).map((key) => [key, HEAT_KINDS[key].title]), kind);
  byId("heat-run").hidden = runs.length === 1;

  const { ends, zero, nonfinite, colors } = HEAT_KINDS[kind];
  const swatch = (background, className = "") => element("i", { className, style: `background:${background}` });
  const gradient = swatch(`linear-gradient(90deg,${colors()})`, "scale");
  const key = [[ends[0], gradient, ends[1]], [swatch(css("zero")), zero], [swatch(css("nonfinite")), nonfinite]];
  byId("heat-key").replaceChildren(...key.map((parts) => element("span", {}, ...parts)));

  const list = byId("heat-rows");
  const focused = list.contains(document.activeElement) && document.activeElement.title;
  const labels = rows.map(({ node, depth }) => {
    const properties = { title: node.path, style: `padding-left:${depth * 10}px` };
    // A block's number says little without the name of its list.
    const label = /^\d+$/.test(node.label) ? node.path.split(".").slice(-2).join(".") : node.label;
    if (!node.children.length) return element("div", properties, label);
    const onclick = () => change(() => (view.unfolded[`.${node.path}`] = !isUnfolded(node)));
    return element("button", { ...properties, onclick, ariaExpanded: isUnfolded(node) }, label);
  });
  list.style.setProperty("--row", `${ROW_HEIGHT}px`);
  list.replaceChildren(...labels);
  labels.find((label) => label.title === focused)?.focus({ preventScroll: true });
}

const heatRun = () => (runs[view.heatRun]?.heat ? runs[view.heatRun] : runs.find((run) => run.heat));

function drawHeat() {
  const run = heatRun();
  byId("layers").hidden = !run;
  if (!run) return;
  const kind = view.heatKind in run.heat.maps ? view.heatKind : Object.keys(run.heat.maps)[0];
  const rows = unfoldedRows((run.tree ??= moduleTree(run.heat.names, run.noted)));
  drawHeatControls(run, kind, rows);

  const plot = byId("heat-plot");
  const foot = Math.max(MARGIN.b, LEAST_HEIGHT - rows.length * ROW_HEIGHT);
  plot.style.height = `${rows.length * ROW_HEIGHT + foot}px`;
  const most = Math.min(plot.clientWidth / COLUMN_PIXELS, MOST_CELLS / rows.length);
  const columns = heatColumns(run.heat.maps[kind], run, most);
  const layout = baseLayout(plot, 0);
  Object.assign(layout.margin, { t: 0, b: foot });
  layout.xaxis.showgrid = false;
  layout.yaxis = { range: [rows.length, 0], fixedrange: true, visible: false };
  const traces = columns.length ? heatTraces(run, kind, rows, columns) : [];
  drawPlot(plot, traces, layout, (click) => chooseNear(plot, click, eventsInView([heatRun()])));
}
