"""A build holds no weights, and PyTorch still computes from the stored ones."""

import threading

import numpy as np
import pytest

import fbmodel
from fbmodel.ir.tensors import LazyTensor
from tests.support import optional, private_bytes
from tests.transformers.checkpoints import save_checkpoint, torch, transformers

pytestmark = pytest.mark.heavy
gguf, placeholders = optional("gguf"), optional("fbmodel.transformers.placeholders")
BFLOAT16 = fbmodel.DType.BFLOAT16.numpy


def matrix(rows=10, columns=32, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, columns)).astype(BFLOAT16)


def wide(array):
    return torch.from_numpy(array.astype("f4"))


@pytest.mark.parametrize("is_packed", [False, True])
def test_operators_get_the_stored_numbers_in_chunks(monkeypatch, is_packed):
    monkeypatch.setattr(placeholders, "_CHUNK_NUMBERS", 3 * 32)
    stored, counts = matrix(), []
    real = wide(stored)
    if is_packed:
        blocks = gguf.quantize(stored.astype("f4"), gguf.GGMLQuantizationType.Q8_0)
        stored = fbmodel.PackedTensor("q8_0", stored.shape, blocks)
        real = wide(stored.unpack())
    made, x, ids = placeholders.Placeholders(), torch.randn(2, 3, 32), torch.tensor([[9, 0, 9]])
    weight, functional = made.of(stored), torch.nn.functional
    for work in (
        lambda w: functional.linear(x, w),
        lambda w: functional.linear(x, w, torch.arange(10.0)),
        lambda w: functional.embedding(ids, w),
        lambda w: x[..., :10] @ w,
        lambda w: w.t()[3] * w.sum(),
    ):
        with made.running(counts.append):
            answer = work(weight)
        torch.testing.assert_close(answer, work(real))
    assert (counts[0], weight.count_nonzero()) == (stored.nbytes, 0)
    with made.running(counts.append), pytest.raises(IndexError):
        functional.embedding(ids + 1, weight)
    with made.running(counts.append), pytest.raises(NotImplementedError, match="changes its weights"):
        weight.mul_(2)


def test_what_loading_joins_or_splits_stays_lazy_and_in_its_dtype():
    made, stored = placeholders.Placeholders(), [matrix(seed=seed) for seed in (0, 1, 0)]
    first, second, twin = map(made.of, stored)
    with made.loading():
        assert (torch.equal(first, twin), torch.equal(first, second)) == (True, False)
        part = torch.stack([first, second]).transpose(1, 2).chunk(2, dim=1)[1].contiguous()
    lazy = made.stored_behind(part.numpy())
    assert isinstance(lazy, LazyTensor)
    np.testing.assert_array_equal(lazy.read(), np.stack(stored[:2]).swapaxes(1, 2)[:, 16:], strict=True)
    assert not made.were_written


@pytest.mark.slow
def test_a_model_that_changes_its_weights_as_it_is_loaded_is_built_from_those(tmp_path, monkeypatch):
    folder = save_checkpoint(tmp_path, "bert", "", num_hidden_layers=1, dtype=torch.bfloat16)

    def tie_weights(self, **options):
        self.embeddings.word_embeddings.weight.data[3:].mul_(-1)

    monkeypatch.setattr(transformers.BertModel, "tie_weights", tie_weights)
    name = "embeddings.word_embeddings.weight"
    built, stored = fbmodel.transformers.build(folder).tensors[name], fbmodel.load(folder).tensors[name]
    np.testing.assert_array_equal(built[3:], -stored[3:])


@pytest.mark.slow
def test_a_build_takes_far_less_memory_than_its_weights(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 1, "initializer_range": 0.02}
    folder = save_checkpoint(tmp_path / "m", "llama", "ForCausalLM", dtype=torch.bfloat16, **sizes)
    fbmodel.transformers.build(folder)  # The exporter's own memory is then in use.
    first = dict(fbmodel.load(folder, mode="read").tensors)
    layers = {k.replace(".0.", f".{n}."): v.copy() for n in range(24) for k, v in first.items()}
    fbmodel.save(layers, folder / "model.safetensors")
    transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=24).save_pretrained(folder)
    del layers
    seen, done = [private_bytes()], threading.Event()

    def look():
        while not done.wait(0.01):
            seen.append(private_bytes())

    (looking := threading.Thread(target=look)).start()
    try:
        fbmodel.save(fbmodel.transformers.build(folder), tmp_path / "m.fbm")
    finally:
        done.set()
        looking.join()
    assert max(seen) - seen[0] < (tmp_path / "m.fbm").stat().st_size / 2
