import json
import re
import shutil

import pytest

import fbmodel
from tests.docs.following import follow
from tests.support import ROOT, optional

pytestmark = pytest.mark.heavy


def test_viewing_a_model(tmp_path):
    optional("netron")
    model = fbmodel.load(
        shutil.copy(ROOT / "tests/golden/v1-built-embedder.fbm", tmp_path / "minilm.fbm")
    ).model
    name = next(name for name in model.tensors if name.endswith("word_embeddings.weight"))
    model.module[name] = model.tensors[name] * 1.5
    fbmodel.save(model, tmp_path / "tuned.fbm")
    follow("docs/view.md", tmp_path)
    plain, ranges, changes = (
        json.loads(
            re.search('id="content">(.*?)</script>', (tmp_path / f"{page}.html").read_text("utf-8"))[1]
        )
        for page in ("minilm", "ranges", "changes")
    )
    assert plain["models"][0]["statistics"] is None
    assert len(ranges["models"][0]["statistics"]) == len(plain["models"][0]["tensors"])
    assert [(change[0], change[5]) for change in changes["changes"]["tensors"]] == [
        (name, pytest.approx(0.5))
    ]
