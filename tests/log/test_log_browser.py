"""The page in a headless browser, worked with the mouse as a reader would.

The browser is Chromium, or the Firefox that `FIREFOX` names, as under `make test-firefox`.
"""

import math
import os
import random
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright
from support import logs
from support.logs import ODD_NAMES

from gradgate import Explanation, Log, read_log
from gradgate._cli import main
from gradgate._log import command
from gradgate._log.page import summary
from gradgate._log.page.document import page as page_of

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("chrome")
FIREFOX = os.environ.get("FIREFOX")
# Firefox ignores a context's `color_scheme`, so all its tests run in the dark.
DARK = {"layout.css.prefers-color-scheme.content-override": 0}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (CHROMIUM or FIREFOX or os.environ.get("CI")), reason="needs Chromium on the PATH"
    ),
]
expect.set_options(timeout=30_000)

NAMES = ["embed.weight", *(f"h.{i}.{part}.weight" for i in range(12) for part in ("attn", "mlp"))]
LOSS, NORM, RATE = (f'[data-chart="{name}"]' for name in ("loss", "norm", "lr"))
HEAT = "#heat-plot"


def write_story(path, count=200):
    """Each tensor's norm is 0.2. At 50 one is 40 times that, 120 is skipped, and 160 drops."""
    explanation = Explanation(
        "backward", 1, 0, (5,), None, "h.4.mlp", "sqrt", "net.py:7", "A root."
    )
    rare = {
        120: {"skipped": True, "reason": "nonfinite", "explanation": explanation},
        160: {"dropped": (2,)},
    }
    rare[120]["nonfinite"] = tuple(NAMES[:11])
    with Log(path) as log:
        for step in range(count):
            norms = dict.fromkeys(NAMES, 0.2) | ({"h.3.mlp.weight": 8.0} if step == 50 else {})
            norms |= dict.fromkeys(NAMES[:11], math.nan) if step == 120 else {}
            fields = {"tensor_norms": norms, "update_ratios": dict.fromkeys(NAMES, 0.002)}
            report = logs.report(step, math.hypot(*norms.values()), **fields, **rare.get(step, {}))
            log.write(report, loss=10 - step / 100, lr=0.001 * (step + 1))
    return path


class Reader:
    """What a reader can do to the page, and see of it."""

    def __init__(self, page):
        self.page = page

    def wait(self):
        self.page.wait_for_selector("body[aria-busy=false]")

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).first.click()
        self.wait()

    def range(self, plot):
        return self.page.locator(plot).evaluate("plot => plot.layout.xaxis.range")

    def place(self, plot, step, depth=0.5):
        area = self.page.locator(f"{plot} .nsewdrag")
        area.evaluate("node => node.scrollIntoView({block: 'center'})")
        box, (low, high) = area.bounding_box(), self.range(plot)
        return box["x"] + box["width"] * (step - low) / (high - low), box["y"] + box[
            "height"
        ] * depth

    def hover(self, plot, step, depth=0.5):
        self.page.mouse.move(*self.place(plot, step, depth))
        return self.page.locator(f"{plot} .hoverlayer")

    def hover_row(self, name, step):
        rows = self.rows()
        return self.hover(HEAT, step, (rows.index(name) + 0.5) / len(rows))

    def drag(self, plot, first, last):
        self.page.mouse.move(*self.place(plot, first))
        self.page.mouse.down()
        self.page.mouse.move(*self.place(plot, last), steps=3)
        self.page.mouse.up()
        expect(self.page.locator("#zoom-all")).to_be_enabled()
        self.wait()

    def rows(self):
        return self.page.locator("#heat-rows > *").evaluate_all("rows => rows.map(r => r.title)")

    def listed(self):
        return self.page.locator("#events td:first-child").all_inner_texts()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        if FIREFOX:
            # This channel drives a stock Firefox over WebDriver BiDi. With no DNS, it calls nobody.
            yield playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=FIREFOX,
                firefox_user_prefs={"network.dns.disabled": True, **DARK},
            )
        else:
            yield playwright.chromium.launch(executable_path=CHROMIUM or "chromium")


@contextmanager
def opened(browser, path, fake_clock=False, **options):
    """The page must report no error, and ask for nothing but itself."""
    with browser.new_context(offline=True, **options) as context:
        page, complaints = context.new_page(), []
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: message.type == "error" and complaints.append(message))
        page.on(
            "request",
            lambda r: r.url.startswith(("file:", "data:", "blob:")) or complaints.append(r),
        )
        if fake_clock:
            page.clock.install()
        page.goto(path.as_uri())
        Reader(page).wait()
        yield Reader(page)
        assert complaints == []


def rendered(*paths):
    output = paths[0].with_suffix(".html")
    assert main(["report", *map(str, paths), "-o", str(output)]) == 0
    return output


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    return rendered(write_story(tmp_path_factory.mktemp("story") / "run.jsonl"))


@pytest.fixture(scope="module")
def one_tab(browser, story):
    with opened(browser, story) as reader:
        yield reader


@pytest.fixture
def reader(one_tab):
    one_tab.page.evaluate(
        "change(() => Object.assign(view, {range: null, selected: null, unfolded: {}}))"
    )
    one_tab.wait()
    return one_tab


@pytest.mark.parametrize("plot", [LOSS, HEAT])
def test_a_drag_zooms_every_plot_and_the_table_and_a_double_click_undoes_it(reader, plot):
    assert reader.listed() == ["50", "120", "160"]
    reader.drag(plot, 100, 140)
    for other in (LOSS, NORM, RATE, HEAT):
        assert reader.range(other) == pytest.approx([100, 140], abs=0.5)
    assert reader.listed() == ["120"]
    reader.page.mouse.dblclick(*reader.place(RATE, 105))
    expect(reader.page.locator("#range")).to_have_text("updates 0 to 199")
    reader.wait()
    assert reader.range(NORM) == [-0.5, 199.5]


def test_the_main_plots_line_up(reader):
    assert len({round(reader.place(plot, 150)[0]) for plot in (LOSS, NORM, HEAT)}) == 1


def test_hovering_gives_the_values(reader):
    expect(reader.hover(LOSS, 77)).to_have_text("77loss: 9.23")
    expect(reader.hover(RATE, 99)).to_contain_text("lr: 0.1")
    expect(reader.hover(NORM, 50)).to_contain_text("spike, not clipped")
    expect(reader.hover_row("h.4", 120)).to_have_text("h.4update 120NaN or inf")
    expect(reader.hover_row("h.5", 120)).to_contain_text("norm 0.28, 1× its usual")


def test_rows_fold_by_module(reader):
    assert reader.rows() == ["embed.weight", "h", *(f"h.{i}" for i in range(12))]
    expect(reader.hover_row("h.3", 50)).to_contain_text("norm 8, 28× its usual")
    reader.page.locator('#heat-rows [title="h.3"]').click()
    reader.wait()
    assert reader.rows()[5:9] == ["h.3", "h.3.attn.weight", "h.3.mlp.weight", "h.4"]
    expect(reader.hover_row("h.3.mlp.weight", 50)).to_contain_text("norm 8, 40× its usual")
    reader.click("Unfold all")
    assert set(NAMES) < set(reader.rows())
    reader.click("Fold all")
    assert reader.rows() == ["embed.weight", "h"]


def test_the_map_of_update_ratios(reader):
    reader.page.locator("#heat-kind").select_option("ratios")
    reader.wait()
    expect(reader.hover_row("h.2", 30)).to_contain_text("median update ÷ weights 0.002")
    reader.page.locator("#heat-kind").select_option("norms")


def test_a_click_on_a_mark_explains_it(reader):
    card = reader.page.locator("#detail")
    expect(card).to_be_hidden()
    expect(reader.hover(NORM, 120, 0.05)).to_contain_text("skipped for NaN or inf")
    reader.page.mouse.click(*reader.place(NORM, 120, 0.05))
    for text in ("Update 120", "A root.", "net.py:7", "sqrt", "h.4.mlp.weight NaN or inf"):
        expect(card).to_contain_text(text)
    reader.click("Previous")
    expect(card).to_contain_text("h.3.mlp.weight 40×, 100% of the rise")
    reader.click("160")
    expect(card).to_contain_text("Update 160: 1 micro-batch dropped")
    reader.page.keyboard.press("Escape")
    expect(card).to_be_hidden()
    reader.click("Show")
    expect(card).to_contain_text("Update 50")


def test_on_a_phone_in_the_dark(browser, story):
    phone = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
    with opened(browser, story, color_scheme="dark", **phone) as reader:
        page = reader.page
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 24)")
        expect(page.locator(f"{LOSS} .xtick text").first).to_have_css("fill", "rgb(154, 165, 177)")
        # Playwright's tap does nothing over BiDi.
        (page.mouse.click if FIREFOX else page.touchscreen.tap)(*reader.place(NORM, 120, 0.05))
        expect(page.locator("#detail")).to_contain_text("A root.")
        reader.click("Zoom in")
        assert sum(reader.range(HEAT)) / 2 == pytest.approx(120)


def test_two_runs_with_odd_names_are_compared_and_the_names_stay_text(browser, tmp_path):
    odd, text = tmp_path / "<i>&lt;.jsonl", " ".join(ODD_NAMES[:3])
    with Log(odd) as log:
        for report in logs.reports(names=ODD_NAMES):
            fields = report.as_dict()
            if report.step == 57:
                fields["explanation"] = Explanation("input", module=ODD_NAMES[1], _text=text)
            log.write(logs.report(**fields), **dict.fromkeys(ODD_NAMES[:3], 3))
    with opened(browser, rendered(odd, write_story(tmp_path / "plain.jsonl"))) as reader:
        page = reader.page
        label = reader.hover(LOSS, 30)
        expect(label).to_contain_text("<i>&lt;.jsonl, loss: 2")
        expect(label).to_contain_text("plain.jsonl, loss: 9.7")
        assert reader.rows() == [*ODD_NAMES[:3], "\\x1b[2J\\ud800"]
        for index, name in enumerate(ODD_NAMES[:3]):
            expect(reader.hover_row(name, 30)).to_contain_text(name)
            plot = f"#more-charts .chart:nth-child({index + 2}) .plot"
            expect(reader.hover(plot, 30)).to_contain_text(f"{name}: 3")
        reader.click("57")
        expect(page.locator("#detail .summary")).to_have_text(text)
        assert (page.locator("script").count(), page.locator("img, a").count()) == (3, 0)

        page.get_by_label("plain.jsonl").uncheck()
        reader.wait()
        assert reader.listed() == ["33", "57", "90"]
        page.locator("#heat-run").select_option(label="plain.jsonl")
        reader.wait()
        assert reader.rows()[0] == "embed.weight"


def test_a_live_page_follows_the_run_and_keeps_the_zoom(browser, tmp_path):
    def write(count):
        log = write_story(tmp_path / "run.jsonl", count)
        output.write_text(page_of([command._summary(log, "run", 1)], watching=True), "utf-8")

    output = tmp_path / "live.html"
    write(100)
    with opened(browser, output, fake_clock=True) as reader:
        reader.click("Zoom in")
        before = reader.range(LOSS)
        write(150)
        with reader.page.expect_navigation():
            reader.page.clock.fast_forward(11_000)
        reader.wait()
        expect(reader.page.locator(".tiles dd").first).to_have_text("150")
        assert reader.range(LOSS) == before


def test_a_run_with_one_update_and_nothing_finite_is_drawn(browser, tmp_path):
    record = {"step": 7, "norm": "NaN", "skipped": True, "reason": "nonfinite"}
    with opened(browser, rendered(logs.by_hand(tmp_path / "run.jsonl", [record]))) as reader:
        assert reader.listed() == ["7"]
        expect(reader.page.locator(f"{NORM} .point")).to_have_count(1)


def test_a_run_that_exploded_is_not_flattened_and_no_one_tensor_is_blamed(browser, tmp_path):
    losses = [2 - step / 200 for step in range(200)] + [1e3, 1e7, 1e14]
    lines = [
        {"step": i, "norm": 1, "loss": loss, "batch_norms": [1]} for i, loss in enumerate(losses)
    ]
    skip = {"skipped": True, "reason": "nonfinite", "nonfinite": ["a", "b"]}
    log = logs.by_hand(tmp_path / "run.jsonl", [*lines, {"step": 203, "norm": "NaN", **skip}])
    main(["report", str(log), "-o", str(tmp_path / "page.html")])
    with opened(browser, tmp_path / "page.html") as reader:
        assert reader.page.locator(LOSS).evaluate("plot => plot.layout.yaxis.range[1]") < 3
        expect(reader.page.locator("#events")).to_contain_text("NaN or inf in 'b', 'a'")
        expect(reader.page.locator('[data-chart="batch_norms"]')).to_have_count(0)


def test_peaks_and_norms_are_drawn_and_a_recovery_has_a_mark(browser, tmp_path):
    def record(step):
        back = {"skipped": True, "reason": "diverged", "recovered": 25, "lr_factor": 0.3}
        peaks = {f"h.{i}:logits": 1 + step * i for i in range(9)}
        grown = {"peaks": peaks, "weight_norms": {"w": 1 + step}}
        return {"step": step, "norm": 1, **grown, **(back if step == 60 else {})}

    path = logs.by_hand(tmp_path / "run.jsonl", map(record, range(100)))
    with opened(browser, rendered(path)) as reader:
        expect(reader.hover('[data-chart="peaks"]', 50)).to_contain_text("401")
        expect(reader.hover('[data-chart="weight_norms"]', 50)).to_contain_text("51")
        expect(reader.page.locator("#events")).to_contain_text("back to the weights of update 25")
        expect(reader.page.locator("#events .recovery")).to_have_count(1)


def noisy(path, count, seed):
    dice = random.Random(seed)

    def record(step):
        fields = {"step": step, "norm": dice.uniform(1, 1.5), "loss": dice.uniform(2, 3)}
        bad = {"norm": "NaN", "loss": "NaN", "skipped": True, "reason": "nonfinite"}
        return fields | (bad if step % 97 == 50 else {"drops": 1} if step % 97 == 53 else {})

    return logs.by_hand(path, map(record, range(count)))


TOOLTIPS = """async (plot) => {
  const area = plot.querySelector(".nsewdrag"), box = area.getBoundingClientRect(), found = [];
  for (let share = 0.004; share < 1; share += 0.0165) {
    const place = { clientX: box.left + share * box.width, clientY: box.top + 50, bubbles: true };
    area.dispatchEvent(new MouseEvent("mousemove", place));
    await new Promise((resume) => setTimeout(resume, 55));
    const rows = [...plot.querySelectorAll(".hoverlayer text")].flatMap((text) =>
      text.querySelector(".line") ? [...text.querySelectorAll(".line")] : [text]);
    found.push(rows.map((row) => row.textContent.replaceAll("\\u200b", "")));
  }
  return found;
}"""


@pytest.mark.parametrize(
    ("counts", "points", "zoom"),
    [((4000,), None, None), ((4000, 2500), None, [2460, 2520]), ((4000, 2500), 2000, None)],
    ids=["one run", "two runs, zoomed", "two runs, thinned"],
)
def test_every_tooltip_is_in_the_log(browser, tmp_path, monkeypatch, counts, points, zoom):
    paths = [noisy(tmp_path / f"{i}.jsonl", count, i) for i, count in enumerate(counts)]
    records, seen = [read_log(path) for path in paths], set()
    monkeypatch.setattr(summary, "_POINTS", points or summary._POINTS)
    with opened(browser, rendered(*paths)) as reader:
        reader.page.evaluate("range => zoomTo(range)", zoom)
        reader.wait()
        reader.place(NORM, 0)
        tooltips = [
            *reader.page.locator(LOSS).evaluate(TOOLTIPS),
            *reader.page.locator(NORM).evaluate(TOOLTIPS),
        ]
    for title, *rows in tooltips:
        for row in rows:
            run, rest = re.fullmatch(r"(?:. )?(?:(\d)\.jsonl, )?(.*)", row).groups()
            found = re.fullmatch(r"(loss|norm): (.+?)(?: at update (.+))?", rest)
            record = records[int(run or 0)][int(((found and found[3]) or title).replace(",", ""))]
            if found is None:
                assert record["drops" if "dropped" in rest else "skipped"]
            else:
                value = math.nan if found[2] == "not finite" else float(found[2])
                assert value == pytest.approx(record[found[1]], rel=1e-4, nan_ok=True)
            seen.add("event" if not found else "elsewhere" if found[3] else math.isnan(value))
    assert seen >= {False, *[True, "event"] * bool(zoom), *["elsewhere"] * bool(points)}


def test_what_is_not_finite_is_shown_so(browser, tmp_path):
    def record(step):
        bad = {"norm": "NaN", "skipped": True, "reason": "nonfinite", "tensor_norms": {}}
        numbers = {"accuracy": "NaN" if step == 2000 else step % 7}
        usual = {"step": step, "norm": 1, "tensor_norms": {"w": 1}, "numbers": numbers}
        return usual | (bad if step == 1000 else {})

    path = logs.by_hand(tmp_path / "run.jsonl", map(record, range(4000)))
    with opened(browser, rendered(path)) as reader:
        expect(
            reader.page.locator('[data-chart="numbers.accuracy"] .trace').first.locator(".js-line")
        ).to_have_count(2)
        expect(reader.hover_row("w", 1000)).to_contain_text("NaN or inf")


def test_the_card_has_both_reasons_and_the_heat_maps_figure_and_hides_no_mark(browser, tmp_path):
    def record(step):
        norm = 3000 if step == 60 else 1 + 3 * (step < 40)
        dropped = {"drops": 1, "explanation": {"cause": "input"}, "explanation_text": "A bad row."}
        return {"step": step, "norm": norm, "tensor_norms": {"w": norm}} | (
            dropped if step == 60 else {}
        )

    path = logs.by_hand(tmp_path / "run.jsonl", map(record, range(70)))
    with opened(browser, rendered(path), viewport={"width": 1200, "height": 560}) as reader:
        reader.page.mouse.click(*reader.place(NORM, 60, 0.1))
        card = reader.page.locator("#detail")
        expect(card).to_contain_text("A bad row. The norm rose, led by 'w'.")
        plot = reader.page.locator(NORM).bounding_box()
        assert plot["y"] + plot["height"] <= card.bounding_box()["y"] + 1
        expect(card).to_contain_text("w 750×")
        reader.page.keyboard.press("Escape")
        expect(reader.hover_row("w", 60)).to_contain_text("750× its usual")


def test_a_live_page_keeps_its_places_follows_the_end_and_says_when_it_is_stale(browser, tmp_path):
    def write(count):
        runs = [
            command._summary(noisy(tmp_path / f"{i}.jsonl", count, i), name, 2)
            for i, name in enumerate(names)
        ]
        output.write_text(page_of(runs, watching=True), "utf-8")

    output, names = tmp_path / "live.html", ["a/long/name/" * 12 + end for end in "xy"]
    write(3000)
    with opened(browser, output, fake_clock=True) as reader:
        page, table = reader.page, reader.page.locator(".scroll:has(#events)")
        assert page.locator("header .scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
        page.evaluate("zoomTo([1000, 3000])")
        reader.wait()
        page.locator("summary").first.click()
        table.evaluate("box => box.scrollTop = 200")
        write(3100)
        with page.expect_navigation():
            page.clock.fast_forward(300_000)
        reader.wait()
        assert reader.range(LOSS) == [1099.5, 3099.5]
        assert page.locator("details").evaluate_all("all => all.map(d => d.open)") == [True, False]
        assert table.evaluate("box => box.scrollTop") == 200
        expect(page.locator("#live")).to_contain_text("nothing new for")
