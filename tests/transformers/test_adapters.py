"""An adapter stays apart from its base, and gives peft's answers."""

import json
import logging
import os
import shutil
from fnmatch import fnmatchcase

import numpy as np
import pytest
from click.testing import CliRunner

import fbmodel
from fbmodel.cli import main
from fbmodel.errors import FbmodelError, LimitError, UnsupportedFormatError, ValidationError
from fbmodel.passes.merging import ADAPTER_SLOTS, floats, merged_weights
from fbmodel.text.decoding import DecodingState, encoded
from tests.support import ROOT, optional
from tests.transformers import whisper
from tests.transformers.adapters import (
    IDS,
    assert_close,
    network_of,
    our_logits,
    peft_logits,
    save_adapter,
    torch,
    transformers,
)
from tests.transformers.checkpoints import TEXTS, byte_tokenizer, save_checkpoint

pytestmark = pytest.mark.slow
build = optional("fbmodel.transformers").build

QV = ["q_proj", "v_proj"]
ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "q and v": {"target_modules": QV, "task_type": "CAUSAL_LM"},
    "all, with patterns": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"1.mlp.up_proj": 2, "up_proj": 12, "^model.layers.0.self_attn.k_proj": 1},
        "alpha_pattern": {r"layers\.[02]\..*v_proj": 20},
    },
    "some layers": {
        "target_modules": QV,
        "layers_to_transform": [0, 2],
        "exclude_modules": ["2.self_attn.v_proj"],
    },
    "a pattern, and biases": {"target_modules": r".*\.(k|o)_proj", "lora_bias": True, "bias": "all"},
    "DoRA": {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True},
    "the embedding alone": {"target_modules": ENDS[:1]},
    "both ends, tied": {"target_modules": ENDS, "ensure_weight_tying": True},
    "a saved head and norms": {
        "target_modules": QV,
        "modules_to_save": ["lm_head", "input_layernorm", "norm"],
    },
    "saved ends, tied": {"target_modules": QV, "modules_to_save": ENDS, "ensure_weight_tying": True},
    "more tokens": {"target_modules": QV, "tokens": 270},
    "more tokens, and a saved head": {"target_modules": QV, "modules_to_save": ["lm_head"], "tokens": 270},
    "trained tokens": {"target_modules": QV, "trainable_token_indices": [200, 7, 40]},
    "trained new tokens": {"target_modules": QV, "trainable_token_indices": [269, 260], "tokens": 270},
    "a .bin": {"target_modules": QV, "saving": {"safe_serialization": False}},
}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A tied bfloat16 decoder with biases, as a checkpoint and built, and an adapter of it."""
    place = tmp_path_factory.mktemp("adapters")
    options = {"dtype": torch.bfloat16, "attention_bias": True, "initializer_range": 0.1}
    save_checkpoint(place / "chat", "llama", "ForCausalLM", **options)
    fbmodel.save(model := build(place / "chat"), place / "chat.fbm")
    fbmodel.save(fbmodel.passes.quantize(model, "int8"), place / "int8.fbm")
    np.save(
        place / "qv.npy",
        peft_logits(save_adapter(place / "qv", network_of(place / "chat"), **KINDS["q and v"])),
    )
    return place


@pytest.fixture
def adapter(place, tmp_path):
    return shutil.copytree(place / "qv", tmp_path / "qv")


def configure(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(adapter, change):
    path = adapter / "adapter_model.safetensors"
    fbmodel.save(change({name: t.copy() for name, t in fbmodel.load(path).tensors.items()}), path)


def merged_network(model):
    config = transformers.AutoConfig.for_model(**json.loads(model.assets["config.json"]))
    weights = {name: torch.tensor(floats(t)) for name, t in merged_weights(model).items()}
    cls = getattr(transformers, model.module.class_name)
    return cls.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_pefts_answer_unmerged_merged_and_over_a_quantized_base(place, tmp_path, kind):
    options = dict(KINDS[kind])
    tokens = options.pop("tokens", None)
    ids = np.where(IDS == 258, (tokens or 259) - 1, IDS)
    expected = peft_logits(save_adapter(tmp_path, network_of(place / "chat", tokens=tokens), **options), ids)
    effect = np.abs(expected[:, :259] - peft_logits(network_of(place / "chat"))).max()
    assert effect > 0.1 * np.abs(expected).max()

    fbmodel.save(build(tmp_path, base=place / "chat.fbm"), place / "tuned.fbm", base=place / "chat.fbm")
    model = fbmodel.load(place / "tuned.fbm").model
    assert_close(our_logits(model, ids), expected)
    assert model.metadata["adapter"] == tmp_path.name
    assert_close(peft_logits(merged_network(model), ids), expected)
    assert_close(our_logits(build(tmp_path, base=place / "int8.fbm"), ids), expected, 0.05)


def test_the_command_borrows_every_weight_of_the_base(place):
    arguments = ["build", place / "qv", place / "small.fbm", "--base", place / "chat.fbm"]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    tuned, base = fbmodel.load(place / "small.fbm"), fbmodel.load(place / "chat.fbm")
    assert_close(our_logits(tuned.model), np.load(place / "qv.npy"))
    assert all(np.array_equal(tuned.tensors[name], base.tensors[name]) for name in base.tensors)
    own = sum(tuned.tensors[name].nbytes for name in tuned.tensors if name not in base.tensors)
    assert 0 < own < os.path.getsize(place / "qv/adapter_model.safetensors")
    weights = sum(base.tensors[name].nbytes for name in base.tensors if "proj" in name)
    assert os.path.getsize(place / "small.fbm") < os.path.getsize(place / "chat.fbm") - weights + own + 12_000


def test_an_adapter_beside_its_bases_weights_is_not_dropped(place, adapter, caplog):
    shutil.copytree(place / "chat", adapter, dirs_exist_ok=True)
    configure(adapter, base_model_name_or_path="somewhere/else")
    assert_close(our_logits(build(adapter)), np.load(place / "qv.npy"))
    assert "not onto somewhere/else; if those have it merged in already" in caplog.text
    (adapter / "adapter_config.json").unlink()
    with pytest.raises(UnsupportedFormatError, match=r"adapter_model\.safetensors and no adapter_config"):
        build(adapter)


def test_a_16_bit_adapter_keeps_its_size_and_its_answer(place, adapter):
    peft = optional("peft")
    change_tensors(adapter, lambda tensors: {name: t.astype(np.float16) for name, t in tensors.items()})
    model = build(adapter, base=place / "chat.fbm")
    expected = peft_logits(peft.PeftModel.from_pretrained(network_of(place / "chat"), adapter))
    assert_close(our_logits(model), expected, 2e-5)
    assert model.tensors["model.layers.0.self_attn.q_proj.lora_up"].dtype == np.float16


def test_quantizing_a_tuned_model_leaves_its_adapter_and_a_cast_keeps_it(place, tmp_path):
    expected = peft_logits(save_adapter(tmp_path, network_of(place / "chat"), target_modules=QV, r=32))
    model = build(tmp_path, base=place / "chat.fbm")
    smaller = fbmodel.passes.quantize(model, "int8")
    names = [name for name in model.tensors if name.endswith(ADAPTER_SLOTS)]
    assert names
    assert all(np.array_equal(smaller.tensors[name], model.tensors[name]) for name in names)
    assert_close(our_logits(smaller), expected, 0.05)
    assert_close(our_logits(fbmodel.passes.cast(model, "float16")), expected, 0.01)
    with pytest.raises(ValidationError, match=r"cannot be merged, since .*q_proj\.weight is quantized"):
        merged_weights(smaller)


def test_its_own_tokenizer_template_and_settings_count(place, adapter):
    base = fbmodel.load(place / "chat.fbm")
    (tokenizer := byte_tokenizer(frames=False)).save_pretrained(adapter)
    assert build(adapter, base=place / "chat.fbm").assets["tokenizer.json"] == base.assets["tokenizer.json"]

    tokenizer.chat_template, tokenizer.eos_token = "{{ messages[0].content }}{{ eos_token }}", "!"
    tokenizer.save_pretrained(adapter)
    text = fbmodel.text.TextModel(build(adapter, base=place / "chat.fbm"))
    assert text._generator.prompt_ids([{"role": "user", "content": "hi"}]) == tokenizer("hi!").input_ids
    assert text._generator.config["eos_token_id"] == [2, tokenizer.eos_token_id]

    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(adapter)
    settings = json.loads(build(adapter, base=place / "chat.fbm").assets["generation_config.json"])
    assert settings["max_new_tokens"] == 3


def test_a_template_in_an_older_tokenizer_config_goes_before_the_bases(place, adapter):
    byte_tokenizer(frames=False).save_pretrained(adapter)
    (adapter / "chat_template.jinja").unlink()
    path, template = adapter / "tokenizer_config.json", "{{ messages[0].content }}?"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template}))
    assert build(adapter, base=place / "chat.fbm").assets["chat_template.jinja"] == template.encode()


@pytest.mark.parametrize("kind", ["adapter", "built file", "GGUF"])
def test_a_file_that_would_answer_otherwise_than_generate_is_refused(place, tmp_path, monkeypatch, kind):
    generator = fbmodel.text.generator.Generator
    ids = generator.prompt_ids
    monkeypatch.setattr(generator, "prompt_ids", lambda *args, **options: [1, *ids(*args, **options)])
    source, base = place / "qv", place / "chat.fbm"
    if kind == "built file":
        source, base = ROOT / "tests/golden/v1-built-chat.fbm", None
    elif kind == "GGUF":
        files = optional("tests.transformers.gguf_files")
        source, base = (
            files.write_gguf(tmp_path / "m.gguf", "gpt2", vocabulary=files.byte_level(), layers=1),
            None,
        )
    with pytest.raises(ValidationError, match="for 'Hi' the file would give"):
        build(source, base=base)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"task_type": "QUESTION_ANS"}, "task_type QUESTION_ANS"),
        ({"task_type": "SEQ_CLS"}, r"is for text-classification, and .* was built for text-generation"),
        *(
            ({"init_lora_weights": s}, f"init_lora_weights is {s}")
            for s in ("pissa_niter_4", "olora", "loftq")
        ),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"use_something_new": True}, "use_something_new"),
        ({"r": 8}, "rank 8"),
        ({"r": "4"}, "has the r '4'"),
        ({"alpha_pattern": {"q_proj": None}}, "lora_alpha None"),
        ({"use_dora": True}, "magnitude"),
        ({"target_modules": ["q_proj"]}, "v_proj, which its config does not target"),
        ({"target_modules": [*QV, "k_proj"]}, "k_proj, and has no tensors"),
        ({"rank_pattern": {"(": 4}}, "is no pattern"),
        ({"rank_pattern": {"(a{99999}){99999}": 4}}, "takes too long"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(place, adapter, changes, message):
    configure(adapter, **changes)
    with pytest.raises(FbmodelError, match=message):
        build(adapter, base=place / "chat.fbm")


def test_a_pattern_that_never_ends_is_stopped(place, adapter, monkeypatch):
    monkeypatch.setattr("fbmodel.transformers.adapters.config._MATCHING_SECONDS", 0.1)
    configure(adapter, rank_pattern={r"(.|..|.*)*(.|..|.*)*\3\4\3\d\d\d": 4})
    with pytest.raises(LimitError, match="takes too long"):
        build(adapter, base=place / "chat.fbm")


def test_every_key_that_peft_writes_is_known():
    from fbmodel.transformers.adapters import config

    known = {*config._FOLLOWED, *config._IGNORED, *config._REFUSED}
    assert optional("peft").LoraConfig().to_dict().keys() <= known


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({f"{Q}.lora_E": np.ones(4, "f4")}, "lora_E, which that model lacks"),
        (
            {Q.replace("0", "3") + ".lora_A.weight": np.ones((4, 32), "f4")},
            r"layers\.3.*which that model lacks",
        ),
        ({f"{Q}.lora_A.weight": np.ones((4, 64), "f4")}, r"is no adapter of .*needs \[4, 32\]"),
        ({f"{Q}.lora_A.weight": np.full((4, 32), np.nan, "f4")}, "not finite"),
        ({"base_model.model.model.norm.weight": np.ones(3, "f4")}, r"norm\.weight as \[3\]"),
    ],
)
def test_every_tensor_is_used_or_the_build_fails(place, adapter, extra, message):
    change_tensors(adapter, lambda tensors: tensors | extra)
    with pytest.raises(ValidationError, match=message):
        build(adapter, base=place / "chat.fbm")


def test_a_wrong_edit_is_found_at_build_time(place, monkeypatch):
    from fbmodel.transformers.adapters.methods import MethodEditor

    add = MethodEditor.add
    monkeypatch.setattr(MethodEditor, "add", lambda d, op, *a, **k: add(d, op.replace("Add", "Sub"), *a, **k))
    with pytest.raises(UnsupportedFormatError, match="other numbers than numpy"):
        build(place / "qv", base=place / "chat.fbm")


def test_a_weight_that_is_read_without_its_method_is_not_skipped(place, tmp_path):
    model = fbmodel.load(place / "chat.fbm").model
    attention = model.module["model.layers.1.self_attn"]
    g = fbmodel.GraphBuilder(attention)
    g.output(g.Identity(g.slot("q_proj.weight")), "weight")
    attention.add_method("peek", g.graph())
    fbmodel.save(model, tmp_path / "odd.fbm")
    with pytest.raises(UnsupportedFormatError, match=r"layers\.1.*reads without calling it"):
        build(place / "qv", base=tmp_path / "odd.fbm")


def test_a_base_of_another_name_or_with_an_adapter(place, adapter, tmp_path, caplog):
    model = fbmodel.load(place / "chat.fbm").model
    model.metadata.update(source="makers/Tiny-1B", revision="0" * 40)
    fbmodel.save(model, hub := tmp_path / "hub.fbm")
    configure(adapter, base_model_name_or_path="makers/Tiny-1B-Instruct")
    with pytest.raises(
        ValidationError, match=r"trained on makers/Tiny-1B-Instruct, and .* is makers/Tiny-1B;"
    ):
        build(adapter, base=hub)
    with caplog.at_level(logging.WARNING, "fbmodel"):
        build(adapter, base=place / "chat.fbm")
        assert "if those are two models" in caplog.text
        caplog.clear()
        configure(adapter, base_model_name_or_path="others/tiny-1b-bnb-4bit")
        fbmodel.save(build(adapter, base=hub), tmp_path / "tuned.fbm")
        assert not caplog.text
    with pytest.raises(ValidationError, match="has an adapter already"):
        build(adapter, base=tmp_path / "tuned.fbm")


def test_an_adapter_from_the_hub_may_name_nothing_local(place, tmp_path):
    snapshot = shutil.copytree(place / "qv", tmp_path / "models--someone--lora/snapshots/abc")
    fbmodel.save({"w": np.ones(2, "f4")}, private := tmp_path / "private.gguf")
    for named in str(place / "chat"), str(private), private.as_uri():
        configure(snapshot, base_model_name_or_path=named)
        with pytest.raises(ValidationError, match="may name only a model on the hub"):
            build(snapshot)


def test_an_adapter_from_the_hub_does_not_go_onto_the_merged_weights_beside_it(place, tmp_path, monkeypatch):
    snapshot = shutil.copytree(place / "chat", tmp_path / "models--someone--lora/snapshots/abc")
    tuned = optional("peft").PeftModel.from_pretrained(network_of(place / "chat"), place / "qv")
    tuned.merge_and_unload().save_pretrained(snapshot)
    shutil.copytree(place / "qv", snapshot, dirs_exist_ok=True)
    configure(snapshot, base_model_name_or_path="makers/chat")
    monkeypatch.setattr("fbmodel.transformers.checkpoint._download", lambda *_: place / "chat")
    assert_close(our_logits(build(snapshot)), np.load(place / "qv.npy"))


def test_the_base_is_the_very_file_that_was_named(place):
    model = build(place / "qv", base=(place / "chat.fbm").as_uri())
    assert_close(our_logits(model), np.load(place / "qv.npy"))
    with pytest.raises(ValidationError, match=r"other\.safetensors: is not the model\.safetensors"):
        build(place / "qv", base=place / "chat/other.safetensors")


def test_gpt2_whose_matrices_are_turned(tmp_path):
    save_checkpoint(tmp_path / "base", "gpt2", "ForCausalLM", num_hidden_layers=1)
    options = {"target_modules": ["c_attn", "c_proj", "wpe"], "modules_to_save": ["c_fc"], "use_dora": True}
    tuned = save_adapter(tmp_path / "lora", network_of(tmp_path / "base"), fan_in_fan_out=True, **options)
    assert_close(our_logits(model := build(tmp_path / "lora")), peft_logits(tuned))
    assert_close(peft_logits(merged_network(model)), peft_logits(tuned))


def test_a_classifier_whose_head_only_the_adapter_has(tmp_path):
    save_checkpoint(tmp_path / "base", "roberta", "ForMaskedLM", num_hidden_layers=1)

    def trained(name, labels):
        network = network_of(tmp_path / "base", "ForSequenceClassification", num_labels=labels)
        return peft_logits(save_adapter(tmp_path / name, network, task_type="SEQ_CLS"))

    expected = trained("three", 3)
    assert_close(our_logits(model := build(tmp_path / "three")), expected)
    assert model.metadata["labels"] == ["LABEL_0", "LABEL_1", "LABEL_2"]

    expected = trained("five", 5)
    (tmp_path / "five/config.json").write_text(json.dumps({"id2label": dict(enumerate("abcde"))}))
    network_of(tmp_path / "base", "ForSequenceClassification").save_pretrained(tmp_path / "base")
    fbmodel.save(build(tmp_path / "base"), tmp_path / "two.fbm")
    assert_close(our_logits(model := build(tmp_path / "five", base=tmp_path / "two.fbm")), expected)
    assert sorted(fbmodel.text.TextModel(model).classify("a text")[0]) == list("abcde")


def test_a_tagger_whose_head_only_the_adapter_has(tmp_path):
    save_checkpoint(tmp_path / "base", "bert", "ForMaskedLM", num_hidden_layers=1)
    network = network_of(tmp_path / "base", "ForTokenClassification", num_labels=3)
    expected = peft_logits(save_adapter(tmp_path / "lora", network, task_type="TOKEN_CLS"))
    assert_close(our_logits(model := build(tmp_path / "lora"))[:, -1], expected)
    assert (model.metadata["task"], len(model.metadata["labels"])) == ("token-classification", 3)


def test_an_embedder_gets_the_pooling_that_is_beside_its_adapter(tmp_path):
    library, peft = optional("sentence_transformers"), optional("peft")
    save_checkpoint(tmp_path / "base", "bert", "", num_hidden_layers=1)
    fbmodel.save(build(tmp_path / "base"), tmp_path / "mean.fbm")
    reference = library.SentenceTransformer(str(tmp_path / "base"), device="cpu")
    reference.add_adapter(peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False))
    reference.save(str(tmp_path / "lora"), create_model_card=False)
    model = build(tmp_path / "lora", base=tmp_path / "mean.fbm")
    assert_close(fbmodel.text.TextModel(model).embed(TEXTS), reference.encode(TEXTS))

    (tmp_path / "lora/1_Pooling/config.json").write_text('{"embedding_dimension": 32, "pooling_mode": "cls"}')
    with pytest.raises(ValidationError, match="pooling or later stages"):
        build(tmp_path / "lora", base=tmp_path / "mean.fbm")
    expected = library.SentenceTransformer(str(tmp_path / "lora"), device="cpu").encode(TEXTS)
    assert_close(fbmodel.text.TextModel(build(tmp_path / "lora")).embed(TEXTS), expected)


def test_an_adapters_settings_for_sentences_are_followed_or_refused(tmp_path):
    library, peft = optional("sentence_transformers"), optional("peft")
    save_checkpoint(tmp_path / "bert", "bert", "", num_hidden_layers=1)
    reference = library.SentenceTransformer(str(tmp_path / "bert"), device="cpu")
    reference.append(library.sentence_transformer.modules.Dense(32, 128))
    reference.save(str(tmp_path / "base"), create_model_card=False)
    fbmodel.save(plain := build(tmp_path / "base"), base := tmp_path / "base.fbm")
    reference.add_adapter(peft.LoraConfig(target_modules=["query"], init_lora_weights=False))
    reference.prompts, reference.default_prompt_name = {"query": "Find: "}, "query"
    reference.save(str(lora := tmp_path / "lora"), create_model_card=False)
    assert_close(fbmodel.text.TextModel(build(lora, base=base)).embed(TEXTS), reference.encode(TEXTS))

    for settings, message in [
        ({"sharpen": 2}, "has 'sharpen'"),
        ({"config_args": {"hidden_act": "relu"}}, "another 'hidden_act'"),
    ]:
        (lora / "sentence_bert_config.json").write_text(json.dumps(settings))
        with pytest.raises(FbmodelError, match=message):
            build(lora, base=base)

    # Without a pipeline of its own it has its base's, whose dense stage is quantized too.
    (lora / "modules.json").unlink()
    fbmodel.save(smaller := fbmodel.passes.quantize(plain, "int8"), tmp_path / "int8.fbm")
    assert smaller.tensors["2_Dense.linear.weight"].dtype != np.float32
    ours = fbmodel.text.TextModel(build(lora, base=tmp_path / "int8.fbm")).embed(TEXTS)
    assert_close(ours, reference.encode(TEXTS, prompt=""), 0.1)


def test_an_adapter_whose_network_and_stages_are_in_folders_of_any_name(tmp_path, monkeypatch):
    library, peft = optional("sentence_transformers"), optional("peft")
    save_checkpoint(tmp_path / "base", "bert", "", num_hidden_layers=1)
    fbmodel.save(build(tmp_path / "base"), base := tmp_path / "base.fbm")
    reference = library.SentenceTransformer(str(tmp_path / "base"), device="cpu")
    reference.add_adapter(peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False))
    uncut = reference.encode(TEXTS)
    (lora := tmp_path / "lora").mkdir()
    reference.save(str(inner := lora / "0_Transformer"), create_model_card=False)
    (inner / "1_Pooling").rename(lora / "pooling")
    (inner / "config_sentence_transformers.json").rename(lora / "config_sentence_transformers.json")
    modules = json.loads((inner / "modules.json").read_text())
    (inner / "modules.json").unlink()
    modules[0]["path"], modules[1]["path"] = inner.name, "pooling"
    (lora / "modules.json").write_text(json.dumps(modules))
    (inner / "sentence_bert_config.json").write_text('{"max_seq_length": 6, "do_lower_case": true}')
    reference.max_seq_length = 6
    expected = reference.encode([text.lower() for text in TEXTS])
    assert not np.allclose(expected, uncut, atol=0.01)
    assert_close(fbmodel.text.TextModel(build(lora, base=base)).embed(TEXTS), expected)
    assert_close(fbmodel.text.TextModel(build(lora)).embed(TEXTS), expected)

    def download(name, revision, patterns):
        for path in (path for path in lora.rglob("*") if path.is_file()):
            if any(fnmatchcase(file := path.relative_to(lora).as_posix(), pattern) for pattern in patterns):
                (tmp_path / "abc" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, tmp_path / "abc" / file)
        return tmp_path / "abc"

    monkeypatch.setattr("fbmodel.transformers.checkpoint._download", download)
    assert_close(fbmodel.text.TextModel(build("someone/lora", base=base)).embed(TEXTS), expected)


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    """As CrossEncoder saves one, with its sigmoid in both places where releases have kept that."""
    place, library = tmp_path_factory.mktemp("ranker"), optional("sentence_transformers")
    options = {"num_hidden_layers": 1, "num_labels": 1, "initializer_range": 0.3}
    options["sentence_transformers"] = {"activation_fn": "torch.nn.Sigmoid"}
    save_checkpoint(place / "bert", "bert", "ForSequenceClassification", **options)
    library.CrossEncoder(str(place / "bert"), device="cpu").save(str(place / "base"), create_model_card=False)
    fbmodel.save(build(place / "base"), place / "base.fbm")
    return place


@pytest.mark.parametrize("base", ["base.fbm", "base"])
def test_a_cross_encoders_adapter_brings_its_activation_limit_and_prompt(ranker, tmp_path, base):
    library, peft = optional("sentence_transformers"), optional("peft")
    settings = {"activation_fn": torch.nn.Identity(), "max_length": 24}
    settings |= {"prompts": {"find": "Q: "}, "default_prompt_name": "find"}
    reference = library.CrossEncoder(str(ranker / "base"), device="cpu", **settings)
    reference.add_adapter(
        peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False, task_type="SEQ_CLS")
    )
    reference.save(str(tmp_path), create_model_card=False)
    documents = ["short", "a document that is longer than the limit"]
    ours = fbmodel.text.TextModel(build(tmp_path, base=ranker / base)).rerank("which?", documents)
    assert_close(ours, reference.predict([("which?", document) for document in documents]))


@pytest.mark.parametrize("base", ["base.fbm", "base"])
def test_a_new_head_does_not_get_the_activation_of_a_rankers(ranker, tmp_path, base):
    options = {"num_labels": 3, "ignore_mismatched_sizes": True}
    network = network_of(ranker / "base", "ForSequenceClassification", **options)
    tuned, tokenizer = save_adapter(tmp_path, network, task_type="SEQ_CLS"), byte_tokenizer(frames=True)
    expected = torch.tensor(peft_logits(tuned, np.array([tokenizer("a text").input_ids]))).softmax(-1)[0]
    [ours] = fbmodel.text.TextModel(build(tmp_path, base=ranker / base)).classify("a text")
    assert_close(np.array([ours[f"LABEL_{n}"] for n in range(3)]), expected.numpy())


def test_a_ranker_that_stays_one_keeps_the_scale_of_its_scores(ranker, tmp_path):
    model = fbmodel.load(ranker / "base.fbm").model
    model.metadata["text.rank_activation"] = "none"
    fbmodel.save(model, base := tmp_path / "logits.fbm")
    network = network_of(ranker / "base", "ForSequenceClassification")
    tuned = save_adapter(lora := tmp_path / "lora", network, task_type="SEQ_CLS")
    (lora / "config.json").write_text('{"problem_type": "regression"}')
    with torch.no_grad():
        expected = tuned(**byte_tokenizer(frames=True)("a", "b", return_tensors="pt")).logits[0]
    assert_close(fbmodel.text.TextModel(build(lora, base=base)).rerank("a", ["b"]), expected.numpy())


@pytest.mark.parametrize(
    "kind", ["embedder", "ranker", "template-ranker", "questions", "images", "from-gguf"]
)
def test_each_task_is_checked_and_an_adapter_with_its_bases_settings_changes_none(tmp_path, kind):
    old = fbmodel.load(base := ROOT / f"tests/golden/v1-built-{kind}.fbm")
    network = fbmodel.transformers.from_pretrained(base)
    layer = next(name for name, module in network.named_modules() if isinstance(module, torch.nn.Linear))
    save_adapter(tmp_path, network, target_modules=[layer])
    for assets in ((), old.assets.keys() - {"config.json"}):
        for asset in assets:
            (tmp_path / asset).parent.mkdir(exist_ok=True)
            (tmp_path / asset).write_bytes(old.assets[asset])
        model = build(tmp_path, base=base, progress=(steps := []).append)
        assert steps[-1] == "Checking its answers against the reference's"
        assert {key: model.metadata[key] for key in old.metadata} == dict(old.metadata)


def test_a_whisper_adapter_brings_its_generation_settings(tmp_path):
    base, lora = ROOT / "tests/golden/v1-built-speech.fbm", tmp_path / "lora"
    tuned = save_adapter(lora, fbmodel.transformers.from_pretrained(base), target_modules=QV)
    configure(lora, task_type="SEQ_2_SEQ_LM")
    settings = json.loads(fbmodel.load(base).assets["generation_config.json"]) | {"language": "de"}
    (lora / "generation_config.json").write_text(json.dumps(settings := settings | {"max_length": 7}))
    fbmodel.convert(base, f"{tmp_path}/merged/")
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    shutil.copy(lora / "generation_config.json", tmp_path / "merged")
    sound = np.random.default_rng(0).standard_normal(8000, np.float32)
    ours = fbmodel.speech.SpeechModel(model := build(lora, base=base)).transcribe((sound, 16_000))
    assert ours == whisper.pipeline(tmp_path / "merged")(sound)["text"]
    assert json.loads(model.assets["generation_config.json"])["language"] == "de"

    (lora / "preprocessor_config.json").write_text('{"dither": 0.5}')
    with pytest.raises(UnsupportedFormatError, match="sets 'dither'"):
        build(lora, base=base)


def test_converting_a_folder_with_a_base_and_an_adapter_keeps_both(place, adapter, tmp_path, caplog):
    shutil.copytree(place / "chat", adapter, dirs_exist_ok=True)
    with caplog.at_level(logging.WARNING, "fbmodel"):
        fbmodel.convert(adapter, tmp_path / "both.fbm")
    assert "without its adapter" in caplog.text
    fbmodel.convert(tmp_path / "both.fbm", f"{tmp_path}/back/")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert (tmp_path / "back" / name).read_bytes() == (adapter / name).read_bytes()
    with pytest.raises(ValidationError, match="adapter"):
        fbmodel.transformers.from_pretrained(tmp_path / "both.fbm")


def test_a_checkpoints_folder_as_the_base_and_a_file_that_borrows_from_one(place, tmp_path):
    folder, expected = shutil.copytree(place / "chat", tmp_path / "chat"), np.load(place / "qv.npy")
    fbmodel.save(fbmodel.load(place / "chat.fbm").model, folder / "model.fbm", base=folder)
    for name, base in (("direct", folder), ("through", folder / "model.fbm")):
        arguments = ["build", place / "qv", tmp_path / f"{name}.fbm", "--base", base]
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert_close(our_logits(fbmodel.load(tmp_path / f"{name}.fbm").model), expected)
    (folder / "model.safetensors").unlink()
    for name in "direct", "through":
        with pytest.raises(FbmodelError, match="safetensors"):
            fbmodel.load(tmp_path / f"{name}.fbm")


def test_a_scaled_embedding(tmp_path):
    save_checkpoint(tmp_path / "base", "gemma2", "ForCausalLM", num_hidden_layers=1)
    fbmodel.save(build(tmp_path / "base"), tmp_path / "base.fbm")
    for kind in "DoRA", "both ends, tied", "saved ends, tied", "trained tokens":
        tuned = save_adapter(tmp_path / kind, network_of(tmp_path / "base"), **KINDS[kind])
        assert_close(
            our_logits(model := build(tmp_path / kind, base=tmp_path / "base.fbm")), peft_logits(tuned)
        )
        assert_close(peft_logits(merged_network(model)), peft_logits(tuned))


def test_an_encoder_and_a_decoder_with_more_tokens(tmp_path):
    save_checkpoint(tmp_path / "base", "t5", "ForSeq2SeqLM", num_layers=1)
    network = network_of(tmp_path / "base", "ForSeq2SeqLM", tokens=264)
    tuned = save_adapter(
        tmp_path / "lora", network, task_type="SEQ_2_SEQ_LM", target_modules=["q", "k", "wo"]
    )
    context = encoded(
        fbmodel.compile(model := build(tmp_path / "lora"), method="encode"), IDS[:1], IDS[:1] * 0 + 1
    )
    ours = DecodingState(fbmodel.compile(model, method="decode"), context, in_place=False).feed([0, 263])
    with torch.no_grad():
        theirs = tuned(input_ids=torch.from_numpy(IDS[:1]), decoder_input_ids=torch.tensor([[0, 263]])).logits
    assert_close(ours, theirs[0, -1].numpy())


def test_an_image_classifier_with_a_new_head_and_the_names_of_an_older_transformers(tmp_path):
    save_checkpoint(tmp_path / "base", "vit", "", num_hidden_layers=1)
    network = network_of(tmp_path / "base", "ForImageClassification", num_labels=3)
    tuned = save_adapter(tmp_path / "lora", network, target_modules=QV, modules_to_save=["classifier"])
    old = {"layers.0.attention.q_proj": "encoder.layer.0.attention.attention.query"}
    old["layers.0.attention.v_proj"] = "encoder.layer.0.attention.attention.value"

    def renamed(name):
        return next((name.replace(now, then) for now, then in old.items() if now in name), name)

    change_tensors(tmp_path / "lora", lambda tensors: {renamed(name): t for name, t in tensors.items()})
    configure(tmp_path / "lora", target_modules=["query", "value"])
    pixels = torch.randn(2, 3, 16, 16)
    ours = fbmodel.compile(build(tmp_path / "lora")).run({"pixel_values": pixels.numpy()})["logits"]
    assert_close(ours, tuned(pixel_values=pixels).logits.detach().numpy())


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_fetched_from_the_hub(place, adapter, tmp_path, monkeypatch, weights):
    (snapshot := tmp_path / "abc").mkdir()
    if weights.endswith(".bin"):
        stored = adapter / "adapter_model.safetensors"
        torch.save(
            {name: torch.tensor(t) for name, t in fbmodel.load(stored).tensors.items()}, adapter / weights
        )
        stored.unlink()

    def download(name, revision, patterns):
        for path in (path for pattern in patterns for path in adapter.glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("fbmodel.transformers.checkpoint._download", download)
    model = build("someone/lora", base=place / "chat.fbm")
    assert_close(our_logits(model), np.load(place / "qv.npy"))
    assert (model.metadata["adapter"], model.metadata["adapter.revision"]) == ("someone/lora", "abc")
