"""Runs each page's Python blocks in order, as one script, and follows its links."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def script(page):
    """The page with all but its code blanked, so that errors give its line numbers."""
    parts = re.split(r"(?ms)^```python$(.*?)^```$", page.read_text())
    return "".join(x if i % 2 else "\n" * x.count("\n") for i, x in enumerate(parts))


NNX_PAGES = [page for page in PAGES if "import nnx" in script(page)]
OTHER_PAGES = [x for x in PAGES if script(x).strip() and x not in NNX_PAGES]


def run_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    exec(compile(script(page), str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.long
@pytest.mark.parametrize("page", OTHER_PAGES, ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```$", "", page.read_text())
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [
                re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings
            ]
            assert anchor in slugs


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [x.name for x in PAGES[1:] if f"({x.relative_to(ROOT)})" not in readme] == []


def test_every_picture_is_on_a_page():
    text = "".join(page.read_text() for page in PAGES)
    pictures = (ROOT / "docs" / "images").iterdir()
    assert [x.name for x in pictures if f"images/{x.name}" not in text] == []
