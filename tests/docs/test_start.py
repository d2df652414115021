"""The pages that a new user reads first, and the figures."""

import ast
import re

import pytest

import fbmodel
from tests.docs.following import follow
from tests.support import ROOT, hub_folder, optional

pytestmark = pytest.mark.heavy


@pytest.mark.slow
def test_the_readme(tmp_path):
    optional("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # A folder of that name, so that the test has a fixed revision.
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).symlink_to(hub_folder(name, "model.safetensors", "*.json", "*.txt"))
    follow("README.md", tmp_path)
    assert fbmodel.load(tmp_path / "chat.fbm").metadata["task"] == "text-generation"


def test_installing(tmp_path):
    assert fbmodel.__version__ in follow("docs/installing.md", tmp_path)


def test_the_figures_are_those_of_the_data_files():
    pages = optional("tools.bench.publishing").pages()
    assert pages == {path: path.read_text(encoding="utf-8") for path in pages}


def test_the_common_errors_are_worded_as_in_the_source(tmp_path):
    follow("docs/errors.md", tmp_path)
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "fbmodel").rglob("*.py"))
    source = "\n".join(str(n.value) for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant))
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/errors.md").read_text(), re.M)
    assert (len(quoted) > 10, [words for words in quoted if words not in source]) == (True, [])
