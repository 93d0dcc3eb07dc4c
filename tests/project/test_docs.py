"""Every Python example in the docs runs. The blocks of a page make one program."""

import re

import pytest
from support.programs import ROOT, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pytest_generate_tests(metafunc):
    if "example_page" in metafunc.fixturenames:
        legacy = metafunc.config.getoption("legacy")
        pages = [p for p in PAGES if blocks(p) and (p.stem in ("mxnet", "megengine")) == legacy]
        metafunc.parametrize("example_page", pages, ids=lambda page: page.name)


@pytest.mark.slow
def test_examples_run(example_page, tmp_path):
    assert run_python("\n".join(blocks(example_page)) + "print('ran')", cwd=tmp_path).endswith(
        "ran\n"
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")
    assert not broken, "\n".join(broken)


def test_each_guarantee_that_is_claimed_has_its_test():
    page = ROOT / "docs/details/guarantees.md"
    claims = re.findall(r'\[yes\]\((\S+) "(\w+)"\)', page.read_text())
    assert len(claims) == page.read_text().count("[yes]")
    for file, name in claims:
        assert f"def {name}(" in (page.parent / file).read_text(), name
