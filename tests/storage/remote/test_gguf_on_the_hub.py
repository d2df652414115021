"""A GGUF file to build from, named by its place on a stand-in for the hub."""

import json
import os
from pathlib import Path

import pytest

from fbmodel.errors import UnsupportedFormatError
from fbmodel.ir.tensors import stored_bytes
from tests.storage.remote.test_hub import NEW, OLD, hub  # noqa: F401
from tests.support import optional

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


def test_its_parts_are_fetched_once_and_a_refused_file_never(hub, other_site):  # noqa: F811
    optional("transformers"), optional("torch")
    from fbmodel.transformers.gguf_source import gguf_checkpoint
    from fbmodel.transformers.sources import file_kind
    from tests.transformers.gguf_files import write_gguf

    (store := hub.folder / f"store/{NEW}").mkdir()
    write_gguf(store / "m.gguf", "llama", width=256, split_max_tensors=12)
    write_gguf(store / "experts.gguf", "llama", {".expert_count": 8}, width=256)
    hub.push(NEW, 2)
    (hub.folder / "api/models/org/net/index").write_text(json.dumps({"id": "org/net", "sha": OLD}))

    with (
        pytest.raises(UnsupportedFormatError, match="expert_count"),
        gguf_checkpoint(f"hf://org/net@{NEW}/experts.gguf"),
    ):
        pass
    assert not list(Path(os.environ["FBMODEL_CACHE_DIR"]).rglob("*"))

    url = "hf://org/net/m-00001-of-00002.gguf"
    assert file_kind(url, NEW) == "gguf"
    assert file_kind("hf://org/net/config.json") != "gguf"
    with gguf_checkpoint(url, NEW) as remote, gguf_checkpoint(store / "m-00001-of-00002.gguf") as local:
        requests = len(other_site.requests)
        assert remote.name == f"hf://org/net@{NEW}/m-00001-of-00002.gguf"
        for name, tensor in local.weights.items():
            assert stored_bytes(remote.weights[name]).tobytes() == tensor.tobytes()
    assert len(other_site.requests) == requests
