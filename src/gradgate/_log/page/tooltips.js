// A chart's tooltips. Plotly would give each line's nearest value under one update's number, so the
// lines are silent, and one invisible trace says what the log has for that very update.

const LABEL_WIDTH = 44; // in characters

const wrapped = (text) => text.match(new RegExp(`.{1,${LABEL_WIDTH}}`, "gsu")).map(plain).join("<br>");

// Where the page holds only some points of a line, the nearest one is given with its own update.
function valueAt({ x, y, thinned }, step) {
  const after = bisect(x, step);
  const bold = (i) => `<b>${figure(y[i], 5)}</b>`;
  if (x[after] === step) return bold(after);
  if (!thinned || after === 0 || after === x.length) return null;
  const nearest = step - x[after - 1] <= x[after] - step ? after - 1 : after;
  return `${bold(nearest)} at update ${grouped(x[nearest])}`;
}

// `drawn` has the steps of the points that are on the screen.
function tooltipTrace(chart, lines, drawn, height) {
  const [low, high] = visibleRange();
  const labelled = (run, name) => wrapped([runs.length > 1 && run.name, name].filter(Boolean).join(", ") || " ");
  const rows = lines.map((line) => {
    const { color: lineColor, sign } = lineStyle(chart, line);
    const key = chart.lines.length > 1 ? `<span style="color:${lineColor}">${sign}</span> ` : "";
    return { line, label: key + labelled(line.run, line.name) };
  });
  const marked = chart.marks.map(({ step }) => step);
  const steps = [...new Set([...drawn, ...marked])].filter((step) => step >= low && step <= high);
  steps.sort((a, b) => a - b);
  const text = steps.map((step) => {
    const values = rows.map(({ line, label }) => [label, valueAt(line, step)]).filter(([, value]) => value);
    const events = chart.id === "norm" ? visibleRuns().flatMap((run) => run.markAt.get(step) ?? []) : [];
    const happened = events.map(({ run, what }) => labelled(run, what));
    return [...values.map((pair) => pair.join(": ")), ...happened].join("<br>");
  });
  const y = steps.map(() => height);
  return { x: steps, y, text, mode: "lines", opacity: 0, line: { width: 0 }, hovertemplate: "%{text}<extra></extra>" };
}
