"""The figures of `compare`, against the same sums over transformers' logits."""

import pytest

import fbmodel
from fbmodel.text import compare, divergence
from fbmodel.text.samples import SENTENCES
from tests.support import optional
from tests.transformers.checkpoints import save_checkpoint, torch, transformers

for package in ("onnxruntime", "onnxscript"):
    optional(package)

pytestmark = pytest.mark.slow


def built_pair(folder, kind, auto, **changes):
    """A build and its network, and the same with one matrix disturbed."""
    from fbmodel.transformers import build

    model, models, networks = build(save_checkpoint(folder, kind, auto, **changes)), [], []
    for scale in (0, 0.5):
        network = getattr(transformers, f"AutoModel{auto}").from_pretrained(folder).requires_grad_(False)
        name, weight = [pair for pair in network.named_parameters() if pair[1].ndim == 2][-2]
        weight *= 1 + scale * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
        models.append(model.replace())
        models[-1].module[name] = weight.numpy()
        networks.append(network)
    return models, networks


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


@pytest.fixture
def written(monkeypatch):
    """What the reference's decoder was fed, and the tokens that were scored, step by step."""
    fed, scored, step, add = [], [], divergence.Decoding.step, divergence._Pair._add
    monkeypatch.setattr(divergence.Decoding, "step", lambda self, ids: fed.append(ids) or step(self, ids))
    monkeypatch.setattr(divergence._Pair, "_add", lambda *given: scored.append(given[-1]) or add(*given))
    return lambda: (
        torch.cat([torch.tensor(ids) for ids in fed[::2]], dim=1),
        list(map(torch.tensor, scored)),
    )


def test_a_decoder(tmp_path, written, monkeypatch):
    models, networks = built_pair(tmp_path, "llama", "ForCausalLM", num_hidden_layers=2)
    found = compare(*models)
    fed, scored = written()
    ids = torch.cat([fed, scored[-1][:, None]], dim=1)
    logits = assert_figures(found, networks, lambda net: list(net(ids).logits[:, 3:-1]), list(ids[:, 4:]))
    # Tokens that are drawn fairly surprise a model by its entropy.
    entropy = torch.special.entr(logits.softmax(1)).sum(1).mean().exp().item()
    assert found.perplexity[0] == pytest.approx(entropy, rel=0.2)

    monkeypatch.setattr(divergence, "_TOKENS_AT_ONCE", 40)
    text = " ".join(SENTENCES[:6])
    parts = torch.tensor(transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids).split(96)
    assert len(parts) > 2
    assert_figures(
        compare(*models, text),
        networks,
        lambda net: [net(part[None]).logits[0, :-1] for part in parts],
        [part[1:] for part in parts],
    )


def test_an_encoder_and_decoder(tmp_path, written):
    models, networks = built_pair(tmp_path, "t5", "ForSeq2SeqLM", num_layers=1)
    texts = SENTENCES[:3]
    found = compare(*models, texts)
    fed, scored = written()
    assert all(len(tokens) == len(texts) for tokens in scored)
    sources = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
    assert_figures(
        found,
        networks,
        lambda net: list(net(**sources, decoder_input_ids=fed).logits),
        list(torch.stack(scored, dim=1)),
    )


def test_a_classifier(tmp_path):
    models, networks = built_pair(
        tmp_path, "bert", "ForSequenceClassification", num_hidden_layers=1, num_labels=5
    )
    texts = [text for text in SENTENCES if len(text.encode()) < 90]
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
    first, second = (network(**inputs).logits.softmax(1) for network in networks)
    fbmodel.save(models[1], tmp_path / "other.fbm")
    found = compare(models[0], tmp_path / "other.fbm", texts)
    assert 1 > found.top1 == pytest.approx((first.argmax(1) == second.argmax(1)).double().mean().item())
    assert found.gap == pytest.approx((first - second).abs().max().item(), rel=1e-3)
