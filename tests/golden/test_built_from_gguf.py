"""A model that was built from a GGUF file with K-quants keeps its answer. The file is never made again."""

from pathlib import Path

import fbmodel
from tests.support import optional

FILE = Path(__file__).with_name("v1-built-from-gguf.fbm")


def test_it_holds_its_blocks():
    fbmodel.verify(FILE)
    loaded = fbmodel.load(FILE)
    types = {loaded.tensors.info(name).dtype.name for name in loaded.tensors}
    assert types == {"Q4_K", "Q5_K", "Q6_K", "Q4_1", "Q5_0", "Q5_1", "FLOAT32"}
    assert loaded.metadata["source_format"] == "gguf"


def test_it_answers_as_transformers_did():
    optional("onnxruntime"), optional("tokenizers"), optional("gguf")
    from fbmodel.text import TextModel

    # Its tokens for that GGUF file, each of which leads by far more than rounding can change. The second is
    # a byte that makes no character, and so spoils the byte before it too.
    assert TextModel(FILE).generate("harbour's boats came", max_tokens=5) == "\ufffd\ufffd's  The x"
