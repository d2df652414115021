"""What holds for every page: its links lead somewhere, and a test follows its examples."""

import re

import pytest

from tests.docs.following import EXAMPLE, NOT_RUN, RUN, examples
from tests.support import ROOT

README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
each_page = pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *MANUAL], ids=lambda page: page.relative_to(ROOT).as_posix()
)


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", EXAMPLE.sub("", text_of(page)), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_the_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", EXAMPLE.sub("", text_of(page))):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


@each_page
def test_each_example_is_run_or_says_why_not(page):
    """A block of `text` or `json` shows a layout or some data, and is nothing to run."""
    assert len(re.findall(r"^\s*```", text_of(page), re.M)) == 2 * len(
        found := EXAMPLE.findall(text_of(page))
    )
    assert [text for kind, text in found if kind not in (*RUN, "text", "json") and NOT_RUN not in text] == []
    tests = "".join(text_of(test) for test in (ROOT / "tests/docs").glob("test_*.py"))
    assert not examples(page) or f'follow("{page.relative_to(ROOT).as_posix()}"' in tests


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if page.relative_to(ROOT).as_posix() not in text_of(README)] == []
