"""Take docs/report.png from the page that `make demo` writes. It needs Playwright and Chromium."""

from __future__ import annotations

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[1]
WIDTH = 1200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, nargs="?", default=ROOT / "out/report.html")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "docs/report.png")
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.5)
        tab.goto(arguments.page.resolve().as_uri())
        tab.wait_for_selector("body[aria-busy=false]")
        # Show the page down to the heat map's end, with the first event's card open.
        tab.locator("#events button").first.dispatch_event("click")
        bottom = "map => map.getBoundingClientRect().bottom + scrollY"
        height = tab.locator("#heat").evaluate(bottom)
        tab.set_viewport_size({"width": WIDTH, "height": round(height) + 8})
        tab.wait_for_selector("body[aria-busy=false]")
        tab.screenshot(path=arguments.output)


if __name__ == "__main__":
    main()
