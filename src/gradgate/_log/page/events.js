// Spikes, skips and drops: their marks, their table, and the card that explains one.

const MARKS = {
  spike: { symbol: "triangle-up", sign: "▲" },
  skip: { symbol: "x", sign: "✖" },
  drop: { symbol: "diamond", sign: "◆" },
  recovery: { symbol: "triangle-left", sign: "◀" },
};
const TABLE_ROWS = 200;
const MARK_SPACING = 5; // in pixels
const CLICK_REACH = 14;

// They come in the order of priority, so that whatever shows only some takes the first.
for (const run of runs) {
  const { marks, labels, details } = run.events;
  run.marks = marks.map(([step, kind, label, norm, ratio], rank) => {
    return { run, rank, step, kind, what: labels[label], norm, ratio, detail: details[rank] };
  });
}

function eventsInView(chosenRuns) {
  const [low, high] = visibleRange();
  return chosenRuns.flatMap((run) => run.marks.filter(({ step }) => step >= low && step <= high));
}

function pixelOf(step, width, left) {
  const [low, high] = visibleRange();
  return left + ((step - low) / (high - low)) * (width - left - MARGIN.r);
}

// The foremost event at each place. A norm that is off the axis, or not finite, is at its edge.
function placeMarks(plot, [bottom, top], logarithmic) {
  const [left, places] = [parseInt(css("axis")), new Map()];
  const { clientWidth, clientHeight } = plot;
  const inset = (top - bottom) * 0.04;
  for (const event of eventsInView(visibleRuns())) {
    const own = event.norm === null ? top : logarithmic ? Math.log10(event.norm) : event.norm;
    const value = clamp(own, bottom + inset, top - inset);
    const depth = (top - value) / (top - bottom);
    const pixelY = MARGIN.t + depth * (clientHeight - MARGIN.t - MARGIN.b);
    const column = Math.round(pixelOf(event.step, clientWidth, left) / MARK_SPACING);
    const place = `${event.run.index} ${event.kind} ${column}`;
    if (!places.has(place) || pixelY < places.get(place).pixelY) {
      places.set(place, { ...event, y: logarithmic ? 10 ** value : value, pixelY });
    }
  }
  return [...places.values()];
}

function markTraces(marks) {
  return Object.entries(MARKS).flatMap(([kind, { symbol }]) => {
    const own = marks.filter((mark) => mark.kind === kind).sort((a, b) => a.step - b.step);
    const colors = runs.length > 1 ? own.map((mark) => color(mark.run.index)) : css(kind);
    const trace = {
      name: kind,
      x: own.map((mark) => mark.step),
      y: own.map((mark) => mark.y),
      text: own.map((mark) => plain(mark.what)),
      hovertemplate: "%{text}<extra></extra>",
      mode: "markers",
      marker: { symbol, color: colors, size: own.length > 60 ? 7 : 11, line: { color: css("paper"), width: 1 } },
    };
    return own.length ? [trace] : [];
  });
}

// Choose the event nearest to a click, if one is within reach.
function chooseNear(plot, { event: pointer }, candidates) {
  const box = plot.getBoundingClientRect();
  const [x, y] = [pointer.clientX - box.left, pointer.clientY - box.top];
  let [nearest, least] = [null, Infinity];
  for (const event of candidates) {
    const across = Math.abs(pixelOf(event.step, box.width, plot.layout.margin.l) - x);
    const distance = Math.hypot(across, (event.pixelY ?? y) - y);
    if (across <= CLICK_REACH && distance < least) [nearest, least] = [event, distance];
  }
  if (nearest) choose(nearest.run, nearest.step);
}

// Mark an update in every plot, and bring it into view.
function choose(run, step) {
  const [low, high] = visibleRange();
  view.selected = { run: run.index, step };
  if (run.heat) view.heatRun = run.index;
  const half = (high - low) / 2;
  zoomTo(step < low || step > high ? [step - half, step + half] : view.range);
}

function drawDetail() {
  const card = byId("detail");
  const run = runs[view.selected?.run];
  const event = run?.marks.find(({ step }) => step === view.selected.step);
  card.hidden = !event;
  if (!event) return;
  const [low, high] = visibleRange();
  card.classList.toggle("left", event.step > low + 0.55 * (high - low)); // so that it hides no mark
  const steps = run.marks.map(({ step }) => step).sort((a, b) => a - b);
  const button = (sign, ariaLabel, offset) => {
    const step = steps[steps.indexOf(event.step) + offset];
    const onclick = offset ? () => choose(run, step) : () => change(() => (view.selected = null));
    return element("button", { ariaLabel, onclick, disabled: step === undefined }, sign);
  };
  const usual = event.ratio === null ? "" : `, ${figure(event.ratio, 3)} times the usual`;
  const { summary, facts = {}, tensors = [] } = event.detail ?? {
    summary: "The page has no room for more on this update. gradgate.read_log has its record.",
  };
  const entries = Object.entries({
    ...(runs.length > 1 && { run: run.name }),
    norm: figure(event.norm) + usual,
    ...facts,
  });
  const what = element("span", { className: event.kind }, event.what);
  const buttons = [button("←", "Previous", -1), button("→", "Next", 1), button("✕", "Close", 0)];
  const focused = buttons.find((b) => card.contains(document.activeElement) && b.ariaLabel === document.activeElement.ariaLabel);
  const fact = ([key, value]) => element("div", {}, element("dt", {}, key), element("dd", {}, value));
  const tensor = ([name, remark]) => element("li", {}, element("code", {}, name), " ", element("span", {}, remark));
  card.replaceChildren(
    element(
      "div",
      { className: "heading" },
      element("h2", {}, `Update ${grouped(event.step)}: `, what),
      element("span", { className: "group" }, ...buttons),
    ),
    summary ? element("p", { className: "summary" }, ...withCode(summary)) : "",
    element("dl", { className: "facts" }, ...entries.map(fact)),
    tensors.length ? element("ul", {}, ...tensors.map(tensor)) : "",
  );
  focused?.focus();
}

function drawTable() {
  const events = eventsInView(visibleRuns()).sort((a, b) => a.rank - b.rank);
  const listed = events.slice(0, TABLE_ROWS).sort((a, b) => a.step - b.step);
  const unmarked = visibleRuns().reduce((sum, run) => sum + run.events.total - run.marks.length, 0);
  const notes = [
    events.length ? "A spike is a norm far above those just before it." : "There are none in this range.",
    listed.length < events.length &&
      `These are the foremost ${listed.length} of ${grouped(events.length)} in this range. Zoom in for the rest.`,
    unmarked && `The page has no room for ${grouped(unmarked)} lesser ones, which the figures above include.`,
  ];
  byId("events-note").textContent = notes.filter(Boolean).join(" ");

  const reason = (detail) => detail?.summary ?? detail?.tensors[0]?.join(": ") ?? "";
  const columns = [
    ["update", "", (event) => element("button", { className: "link" }, grouped(event.step))],
    ...(runs.length > 1 ? [["run", "words", (event) => event.run.name]] : []),
    ["what happened", "words", (event) => element("span", { className: event.kind }, event.what)],
    ["norm", "", (event) => figure(event.norm, 3)],
    ["× usual", "", (event) => event.ratio && figure(event.ratio, 3)],
    ["why or where", "words wide", ({ detail }) => element("span", {}, ...withCode(reason(detail)))],
  ];
  const head = element("tr", {}, ...columns.map(([name, className]) => element("th", { className }, name)));
  const rows = listed.map((event) => {
    const cells = columns.map(([, className, content]) => element("td", { className }, content(event)));
    return element("tr", { onclick: () => choose(event.run, event.step) }, ...cells);
  });
  byId("events").replaceChildren(...(rows.length ? [head, ...rows] : []));
}
