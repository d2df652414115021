"""Each page's Python examples run, top to bottom, and its links lead somewhere."""

import re

import pytest

from tests.support import ROOT, optional

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = MANUAL + GUIDES
NEEDS = {"torch": "torch", "graph_compile": "onnxruntime", "ModelStore": "onnxruntime", "gguf": "gguf"}


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in MANUAL if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, python):
    script = examples(page)
    for word, package in NEEDS.items():
        if word in script:
            optional(package)
    assert python(script + "\nprint('finished')").endswith("finished")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in PAGES[0].read_text()
    ] == []
