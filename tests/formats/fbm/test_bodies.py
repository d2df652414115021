"""The bodies of small graphs are decoded in chunks, which must not show."""

import numpy as np
import pytest

import fbmodel
from fbmodel.formats.fbm import body_reader
from tests.models import chain, full_model, linear, parent, plain, saved


@pytest.mark.parametrize("records", [1, 2, 3, 7, 512])
def test_a_model_is_the_same_wherever_the_chunks_end(records, monkeypatch):
    monkeypatch.setattr(body_reader, "_CHUNK_RECORDS", records)
    layers = {f"layer{n}": chain(parent("Block", inner=linear(np.eye(2) * n)), "inner") for n in range(9)}
    for model in (full_model(), fbmodel.Model(module=chain(parent("Net", **layers), *layers))):
        assert plain(fbmodel.load(saved(model)).model) == plain(model)
