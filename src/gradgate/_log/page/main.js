// The controls, and drawing the page again when the view has changed.

const MIN_SPAN = 4; // updates
const RELOAD_SECONDS = 10;
const STALE_SECONDS = 120;

const charts = makeCharts();
let drawing = 0;

// Draw part by part, so that the page answers meanwhile. A newer call takes over.
async function draw() {
  const own = ++drawing;
  document.body.ariaBusy = true;
  const [low, high] = visibleRange();
  byId("range").textContent = `updates ${grouped(Math.ceil(low) + 0)} to ${grouped(Math.floor(high))}`;
  byId("zoom-all").disabled = byId("zoom-out").disabled = !view.range;
  byId("earlier").disabled = low <= WHOLE[0];
  byId("later").disabled = high >= WHOLE[1];
  drawDetail();
  const parts = charts.map((chart) => [chart.plot, () => drawChart(chart)]);
  parts.push([byId("layers"), drawHeat], [byId("events"), drawTable]);
  const distance = ([node]) => {
    const { top, bottom } = node.getBoundingClientRect();
    return Math.max(0, top - innerHeight, -bottom);
  };
  for (const [, drawPart] of parts.sort((a, b) => distance(a) - distance(b))) {
    await new Promise((resume) => setTimeout(resume));
    if (own !== drawing) return;
    drawPart();
  }
  document.body.ariaBusy = false;
}

function change(action) {
  action();
  draw();
}

// Null shows the whole run. A range is moved to lie within it.
function zoomTo(range) {
  const span = range ? Math.max(range[1] - range[0], MIN_SPAN) : Infinity;
  const low = range && clamp((range[0] + range[1] - span) / 2, WHOLE[0], WHOLE[1] - span);
  change(() => (view.range = span < WHOLE[1] - WHOLE[0] ? [low, low + span] : null));
}

// Scale the range and shift it by a share of itself. Zooming in heads for the chosen update.
function move(factor, shift) {
  const [low, high] = visibleRange();
  const chosen = view.selected?.step;
  const middle = factor < 1 && chosen > low && chosen < high ? chosen : (low + high) / 2 + shift * (high - low);
  const half = (factor * (high - low)) / 2;
  zoomTo([middle - half, middle + half]);
}

function addControls() {
  byId("zoom-in").onclick = () => move(1 / 3, 0);
  byId("zoom-out").onclick = () => move(3, 0);
  byId("earlier").onclick = () => move(1, -0.5);
  byId("later").onclick = () => move(1, 0.5);
  byId("zoom-all").onclick = () => zoomTo(null);
  byId("fold").onclick = () => change(() => (view.unfolded = { all: false }));
  byId("unfold").onclick = () => change(() => (view.unfolded = { all: true }));
  byId("heat-run").onchange = ({ target }) => change(() => (view.heatRun = Number(target.value)));
  byId("heat-kind").onchange = ({ target }) => change(() => (view.heatKind = target.value));
  byId("outliers").checked = view.outliers;
  byId("outliers").onchange = ({ target }) => change(() => (view.outliers = target.checked));
  byId("thinned").hidden = !runs.some((run) => run.curves.some((curve) => curve.thinned));
  for (const button of byId("findings").querySelectorAll("button")) {
    button.onclick = () => {
      const { run, step, heat } = button.dataset;
      view.heatKind = heat || view.heatKind;
      choose(runs[run], Number(step));
      byId(heat ? "layers" : "hint").scrollIntoView({ behavior: "smooth" });
    };
  }
  for (const run of runs.length > 1 ? runs : []) {
    const onchange = ({ target }) => {
      const others = view.hiddenRuns.filter((name) => name !== run.name);
      change(() => (view.hiddenRuns = target.checked ? others : [...others, run.name]));
    };
    const box = element("input", { type: "checkbox", checked: visibleRuns().includes(run), onchange });
    box.style.accentColor = `var(--run-${run.index % COLORS})`;
    byId("run-switches").append(element("label", {}, box, run.name));
  }
  addEventListener("keydown", ({ key }) => key === "Escape" && change(() => (view.selected = null)));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  let width = document.body.clientWidth;
  new ResizeObserver(() => width !== (width = document.body.clientWidth) && draw()).observe(document.body);
}

// A page from a file may not fetch, so a live one loads itself again whenever the reader is idle.
function keepUpToDate() {
  byId("live").hidden = false;
  let lastUse = Date.now();
  for (const type of ["pointermove", "pointerdown", "keydown", "scroll"]) {
    addEventListener(type, () => (lastUse = Date.now()), { capture: true, passive: true });
  }
  const showAge = () => {
    const seconds = Date.now() / 1000 - written;
    const isStale = byId("live").classList.toggle("stale", seconds > STALE_SECONDS);
    byId("live").textContent = isStale ? `nothing new for ${grouped(Math.floor(seconds / 60))} minutes` : "live";
  };
  showAge();
  setInterval(() => {
    showAge();
    if (document.hidden || Date.now() - lastUse < 1000 * RELOAD_SECONDS) return;
    history.replaceState({ view, scrollY, ...placesToKeep() }, "");
    location.reload();
  }, 1000);
}

const folds = () => [...byId("findings").querySelectorAll("details")];
const table = () => byId("events").parentElement;
const placesToKeep = () => ({ end: WHOLE[1], open: folds().map(({ open }) => open), tableTop: table().scrollTop });

// A zoomed view that showed the end of the run moves on with it.
function takeUp({ view: chosen, end, open }) {
  Object.assign(view, chosen);
  if (view.range?.[1] >= end - 0.5) view.range = view.range.map((step) => step + WHOLE[1] - end);
  if (view.range && (view.range[0] < WHOLE[0] || view.range[1] > WHOLE[1])) view.range = null;
  folds().forEach((fold, index) => (fold.open = open[index] ?? fold.open));
}

const kept = history.state;
if (kept) history.replaceState(null, "");
if (kept) takeUp(kept);
addControls();
draw().then(() => {
  if (!kept) return;
  table().scrollTop = kept.tableTop;
  scrollTo(0, kept.scrollY);
});
if (watching) keepUpToDate();
