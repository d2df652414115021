"""The figures of `compare`, against the same sums over transformers' logits."""

import copy

import pytest

import fbmodel
from fbmodel.text import compare, divergence
from fbmodel.text.samples import SENTENCES
from tests.support import ROOT, optional
from tests.transformers.checkpoints import byte_tokenizer, save_checkpoint, torch, transformers

for package in ("onnxruntime", "onnxscript"):
    optional(package)

pytestmark = pytest.mark.slow


def built(folder, kind, auto, **changes):
    from fbmodel.transformers import build

    model = build(save_checkpoint(folder, kind, auto, **changes))
    return model, getattr(transformers, f"AutoModel{auto}").from_pretrained(folder)


def with_disturbed(model, network):
    """Two models and their networks, of which the second has noise in one matrix."""
    other, other_network = model.replace(), copy.deepcopy(network.requires_grad_(False))
    name, weight = [pair for pair in other_network.named_parameters() if pair[1].ndim == 2][-2]
    weight *= 1 + torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)) / 2
    other.module[name] = weight.numpy()
    return (model, other), (network, other_network)


def assert_figures(found, networks, logits_of, targets):
    first, second = (torch.cat(logits_of(network)).double() for network in networks)
    following, functions = torch.cat(targets), torch.nn.functional
    kl = functions.kl_div(second.log_softmax(1), first.log_softmax(1), reduction="batchmean", log_target=True)
    perplexities = [functions.cross_entropy(logits, following).exp().item() for logits in (first, second)]
    assert found.count == len(following)
    assert found.kl == pytest.approx(kl.item(), rel=1e-3)
    assert found.top1 == pytest.approx((first.argmax(1) == second.argmax(1)).double().mean().item())
    assert found.top1 < 1
    assert found.perplexity == pytest.approx(perplexities, rel=1e-3)
    return first


def compared_on_written_text(*arguments):
    """Also what the reference's decoder was fed, and the tokens that were scored at each step."""
    fed, scored, step, add = [], [], divergence.DecodingState.step, divergence._DecoderPair._add
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(divergence.DecodingState, "step", lambda self, ids: fed.append(ids) or step(self, ids))
        patch.setattr(divergence._DecoderPair, "_add", lambda *given: scored.append(given[-1]) or add(*given))
        found = compare(*arguments)
    return found, torch.cat(list(map(torch.tensor, fed[::2])), dim=1), list(map(torch.tensor, scored))


def test_a_decoder(monkeypatch):
    from fbmodel.transformers import from_pretrained

    model = fbmodel.load(path := ROOT / "tests/golden/v1-built-chat.fbm").model
    model.metadata["text.max_length"] = 96
    models, networks = with_disturbed(model, from_pretrained(path))
    found, fed, scored = compared_on_written_text(*models)
    ids = torch.cat([fed, scored[-1][:, None]], dim=1)
    logits = assert_figures(found, networks, lambda net: list(net(ids).logits[:, 3:-1]), list(ids[:, 4:]))
    # Tokens that are drawn fairly surprise a model by its entropy.
    entropy = torch.special.entr(logits.softmax(1)).sum(1).mean().exp().item()
    assert found.perplexity[0] == pytest.approx(entropy, rel=0.2)

    monkeypatch.setattr(divergence, "_TOKENS_AT_ONCE", 40)
    text = " ".join(SENTENCES[:6])
    parts = torch.tensor(byte_tokenizer(frames=False)(text).input_ids).split(96)
    assert len(parts) > 2
    assert_figures(
        compare(*models, text),
        networks,
        lambda net: [net(part[None]).logits[0, :-1] for part in parts],
        [part[1:] for part in parts],
    )


def test_an_encoder_and_decoder(tmp_path):
    models, networks = with_disturbed(*built(tmp_path, "t5", "ForSeq2SeqLM", num_layers=1))
    texts = SENTENCES[:3]
    found, fed, scored = compared_on_written_text(*models, texts)
    before_end = (fed == 2).cumsum(1) == 0
    assert not before_end.all()
    sources = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
    assert_figures(
        found,
        networks,
        lambda net: [net(**sources, decoder_input_ids=fed).logits.transpose(0, 1)[before_end.T]],
        scored,
    )


def test_a_classifier(tmp_path):
    models, networks = with_disturbed(
        *built(tmp_path, "bert", "ForSequenceClassification", num_hidden_layers=1, num_labels=5)
    )
    texts = [text for text in SENTENCES if len(text.encode()) < 90]
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
    first, second = (network(**inputs).logits.softmax(1) for network in networks)
    fbmodel.save(models[1], tmp_path / "other.fbm")
    found = compare(models[0], tmp_path / "other.fbm", texts)
    assert 1 > found.top1 == pytest.approx((first.argmax(1) == second.argmax(1)).double().mean().item())
    assert found.gap == pytest.approx((first - second).abs().max().item(), rel=1e-3)
