"""What a build keeps, what it refuses, and the way back to transformers."""

import json
import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import fbmodel
from fbmodel import ValidationError
from fbmodel.cli import main
from fbmodel.ir.tensors import to_array
from fbmodel.text import TextModel
from tests.support import optional
from tests.transformers.checkpoints import (
    TEXTS,
    generated_ids,
    greedy,
    save_checkpoint,
    torch,
    transformers,
    write_vocabulary,
)

pytestmark = pytest.mark.heavy
sentence_transformers = optional("sentence_transformers")
safetensors = optional("safetensors.torch")
build, from_pretrained = fbmodel.transformers.build, fbmodel.transformers.from_pretrained


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A bfloat16 checkpoint, and the file that was built from it."""
    folder = save_checkpoint(tmp_path_factory.mktemp("llama"), "llama", "ForCausalLM", dtype=torch.bfloat16)
    (folder / "README.md").write_text("---\nlicense: mit\n---\nA card.")
    (folder / "LICENSE").write_text("Terms.")
    fbmodel.save(build(folder), file := tmp_path_factory.mktemp("built") / "llama.fbm")
    return folder, file


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_file_holds_the_tree_the_names_and_the_licence(llama):
    folder, loaded = llama[0], fbmodel.load(llama[1])
    assert set(fbmodel.load(folder).tensors) < set(loaded.tensors)
    assert loaded.tensors["lm_head.weight"] is loaded.tensors["model.embed_tokens.weight"]
    assert [loaded.metadata[key] for key in ("task", "source", "license")] == [
        "text-generation",
        folder.name,
        "mit",
    ]
    assert loaded.assets["LICENSE"] == b"Terms."
    assert str(folder.parent).encode() not in llama[1].read_bytes()
    # The last layer was never traced.
    x, mlp = torch.randn(1, 2, 32), from_pretrained(loaded, dtype=torch.float32).model.layers[2].mlp
    [answer] = loaded.graph_compile(method="model.layers.2.mlp.forward").run({"x": x.numpy()}).values()
    np.testing.assert_allclose(answer, mlp(x).detach(), atol=1e-4)


def matrix_dtypes(model):
    infos = map(model.tensors.info, model.tensors)
    return {str(info.dtype) for info in infos if len(info.shape) == 2}


def assert_float32_answers(model, folder):
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = np.array([[5, 6, 7, 200]])
    answer = fbmodel.compile(model).start().run({"input_ids": ids, "attention_mask": np.ones_like(ids)})
    expected = network(torch.from_numpy(ids)).logits[:, -1].detach().numpy()
    np.testing.assert_allclose(answer["logits"], expected, atol=1e-4, strict=True)


def test_a_bfloat16_checkpoint_keeps_its_dtype_and_runs_in_place_in_float32(llama):
    folder, file = llama
    assert matrix_dtypes(fbmodel.load(file)) == {"bfloat16"}
    assert_float32_answers(file, folder)
    assert fbmodel.serving.ModelStore(file).get("llama").prepared


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "claimed"), [("float16", "float32"), ("float32", "bfloat16")])
def test_the_weights_decide_the_dtype_and_not_the_config(tmp_path, stored, claimed):
    folder = save_checkpoint(
        tmp_path, "llama", "ForCausalLM", dtype=getattr(torch, stored), num_hidden_layers=1
    )
    edit_json(folder / "config.json", dtype=claimed)
    model = build(folder)
    assert matrix_dtypes(model) == {stored}
    for name, weight in fbmodel.load(folder).tensors.items():
        np.testing.assert_array_equal(model.tensors[name], weight)
    assert_float32_answers(model, folder)


@pytest.mark.slow
def test_a_build_that_is_widened_answers_and_quantizes_alike(llama, tmp_path):
    fbmodel.save(model := build(llama[0], dtype="float32"), wide := tmp_path / "wide.fbm")
    assert matrix_dtypes(model) == {"float32"}
    assert_float32_answers(model, llama[0])
    loaded = fbmodel.load(wide, mode="cow")
    for name, parameter in from_pretrained(loaded).named_parameters():
        assert parameter.data_ptr() == loaded.tensors[name].ctypes.data
    small = [tmp_path / "of narrow.fbm", tmp_path / "of wide.fbm"]
    for source, target in zip((llama[1], wide), small, strict=True):
        result = CliRunner().invoke(main, ["convert", str(source), str(target), "--quantize", "int4"])
        assert result.exit_code == 0, result.output
    first, second = (fbmodel.load(file).tensors for file in small)
    assert (list(first), first.info("lm_head.weight").dtype.is_packed) == (list(second), True)
    for name in first:
        np.testing.assert_array_equal(
            *(to_array(t[name]).astype("f4") for t in (first, second)), err_msg=name
        )
    assert generated_ids(TextModel(small[0]), "Hi", 20) == generated_ids(TextModel(small[1]), "Hi", 20)


def test_every_kept_file_is_fetched_from_the_hub(tmp_path, monkeypatch):
    hub, kept_files = optional("huggingface_hub"), ["README.md", "LICENSE", "NOTICE"]

    def download(name, revision, **patterns):
        for file in hub.utils.filter_repo_objects([*kept_files, "model.safetensors"], **patterns):
            (tmp_path / file).write_text(file)
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "get_cached_repo_tree", lambda name, revision: kept_files)
    checkpoint = fbmodel.transformers.checkpoint.Checkpoint.fetch("owner/name", None)
    assert checkpoint.kept_files() == {name: name.encode() for name in kept_files}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(200)), "min_new_tokens": 9},
        {"eos_token_id": list(range(200)), "min_length": 30},
        {"suppress_tokens": list(range(100)), "begin_suppress_tokens": list(range(250))},
        {
            "bad_words_ids": [[n] for n in range(3, 100)]
            + [[a, b] for a in range(100, 259) for b in range(100, 130)]
        },
    ],
    ids=lambda settings: " ".join(settings),
)
def test_the_checkpoints_generation_settings_are_followed(llama, settings):
    model, messages = fbmodel.load(llama[1]).model, [{"role": "user", "content": "Hi"}]
    model.assets["generation_config.json"] = json.dumps({"eos_token_id": 2} | settings).encode()
    assert generated_ids(TextModel(model), messages, 50) == greedy(llama[0], messages, 50, **settings)[0]


def test_from_pretrained_gives_views_of_the_file_with_ties_and_buffers_right(llama, tmp_path):
    folder, file = llama
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    loaded, ids = fbmodel.load(file, mode="cow"), torch.tensor([[5, 6, 7]])
    network = from_pretrained(loaded, dtype=torch.bfloat16)
    assert (type(network), network.lm_head.weight) == (type(original), network.model.embed_tokens.weight)
    for name, parameter in network.named_parameters():
        assert parameter.data_ptr() == loaded.tensors[name].ctypes.data
    fbmodel.convert(file, tmp_path / "prepared.fbm", prepare=True)
    fbmodel.convert(folder, tmp_path / "converted.fbm")
    for source in (file, tmp_path / "prepared.fbm", tmp_path / "converted.fbm"):
        torch.testing.assert_close(
            from_pretrained(source, dtype=torch.float32)(ids).logits, original(ids).logits
        )
    assert from_pretrained(tmp_path / "converted.fbm").dtype is torch.bfloat16
    base = from_pretrained(file, transformers.AutoModel, dtype=torch.float32, output_hidden_states=True)
    torch.testing.assert_close(base(ids).hidden_states[-1], original.model(ids)[0])
    for source, message in (
        (fbmodel.passes.quantize(fbmodel.load(file).model, "int8"), "is quantized"),
        (fbmodel.Model({"w": np.ones(1)}), r"no config\.json"),
    ):
        with pytest.raises(ValidationError, match=message):
            from_pretrained(source)


def test_an_old_repository_with_its_own_stages_and_prompts(tmp_path):
    network = save_checkpoint(tmp_path / "network", "bert", "ForMaskedLM", tokenizer=False)
    write_vocabulary(network)
    stages = sentence_transformers.sentence_transformer.modules
    pooling = stages.Pooling(32, list(stages.Pooling.POOLING_MODES), include_prompt=False)
    modules = [
        stages.Transformer(str(network), max_seq_length=30),
        pooling,
        stages.Dense(192, 16, use_residual=True),
    ]
    prompts = {"prompts": {"query": "find this, ", "other": "x "}, "default_prompt_name": "query"}
    theirs = sentence_transformers.SentenceTransformer(
        modules=[*modules, stages.LayerNorm(16), stages.Normalize()], **prompts
    )
    theirs.save(str(folder := tmp_path / "whole"))
    for path in folder.glob("tokenizer*"):
        path.unlink()
    write_vocabulary(folder)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=30)
    weights = safetensors.load_file(folder / "model.safetensors")
    torch.save({f"bert.{name}": tensor for name, tensor in weights.items()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()

    model = build(folder)
    assert (
        model.tensors["bert.embeddings.word_embeddings.weight"]
        is model.tensors["embeddings.word_embeddings.weight"]
    )
    assert "2_Dense.linear.weight" in model.tensors
    for options in ({}, {"prompt_name": "other"}, {"prompt": ""}):
        np.testing.assert_allclose(
            TextModel(model).embed(TEXTS, **options), theirs.encode(TEXTS, **options), atol=1e-4
        )
    assert type(from_pretrained(model)) is transformers.BertModel


def test_a_repository_with_only_a_sentencepiece_model(tmp_path):
    folder = save_checkpoint(tmp_path, "albert", "", tokenizer=False, num_hidden_layers=1)
    optional("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter([text.lower() for text in TEXTS[:3]] * 9),
        model_prefix=str(folder / "spiece"),
        vocab_size=40,
        hard_vocab_limit=False,
        control_symbols=["[CLS]", "[SEP]", "[MASK]", "<pad>"],
        minloglevel=2,
    )
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS[1], return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(folder)(**inputs)[0][0].mean(dim=0).detach()
    np.testing.assert_allclose(TextModel(build(folder)).embed(TEXTS)[1], expected, atol=1e-4)


def test_a_build_that_would_be_wrong_fails_and_writes_nothing(tmp_path, monkeypatch):
    folder = save_checkpoint(tmp_path / "m", "bert", "ForSequenceClassification", num_hidden_layers=1)
    pooler = transformers.models.bert.modeling_bert.BertPooler

    def failure(forward):
        monkeypatch.setattr(pooler, "forward", forward)
        result = CliRunner().invoke(main, ["build", str(folder), str(tmp_path / "m.fbm")])
        assert (result.exit_code, (tmp_path / "m.fbm").exists()) == (5, False)
        return result.stderr

    # One is right only for the length that is traced, and the other loses a weight in the trace.
    assert "differs from PyTorch" in failure(
        lambda self, x: self.dense(x[:, 0]) * (2 if x.shape[1] > 50 else 1)
    )
    assert "leaves out bert.pooler.dense.bias" in failure(
        lambda self, x: (
            x[:, 0] @ self.dense.weight + (0 if torch.compiler.is_exporting() else self.dense.bias)
        )
    )


def test_what_cannot_be_built_is_refused_with_the_cause(tmp_path, llama):
    def spoiled(change):
        folder = shutil.copytree(llama[0], tmp_path / str(len(list(tmp_path.iterdir()))))
        change(folder)
        return folder

    def with_code(folder):
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        edit_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})

    def with_stages(*kinds):
        return lambda folder: (folder / "modules.json").write_text(
            json.dumps([{"path": "", "type": k} for k in kinds])
        )

    known = "sentence_transformers.models."
    for source, task, message in (
        (llama[0], "text-classification", r"lacks score\.weight"),
        (llama[0], "text-ranking", "needs one"),
        (
            spoiled(lambda f: edit_json(f / "config.json", num_hidden_layers=2)),
            None,
            r"has model\.layers\.2\.",
        ),
        (llama[0], "chat", "there are feature-extraction, "),
        (llama[0], "image-classification", "cannot be loaded for image-classification"),
        (llama[0] / "config.json", None, "name the checkpoint's folder"),
        (spoiled(with_code), None, "none is ever run"),
        (
            spoiled(with_stages(known + "Transformer", known + "Pooling", "own.Dense")),
            None,
            r"stage 'own\.Dense'",
        ),
        (
            spoiled(lambda f: edit_json(f / "config.json", architectures=["LlamaForMaskedLM"])),
            None,
            "--task",
        ),
        (
            spoiled(lambda f: edit_json(f / "config.json", quantization_config={"bits": 4})),
            None,
            "quantized already",
        ),
        (spoiled(lambda f: [path.unlink() for path in f.glob("tokenizer*")]), None, "tokenizer"),
        (spoiled(lambda f: (f / "config.json").unlink()), None, r"no config\.json"),
        (spoiled(lambda f: (f / "model.safetensors").write_bytes(b"x")), None, "cannot be loaded"),
    ):
        with pytest.raises(fbmodel.FbmodelError, match=message):
            build(source, task)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("mamba", {}, "it keeps another state than keys and values"),
        (
            "lfm2",
            {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention", "conv"]},
            "it keeps another state than keys and values",
        ),
        ("openai-gpt", {}, "it keeps no cache of keys and values"),
        (
            "llama",
            {"vocab_size": 9},
            r"IndexError: .+ \(at transformers/models/llama/modeling_llama\.py:\d+\)",
        ),
    ],
)
def test_a_decoder_that_cannot_take_a_step_is_refused_with_the_cause(tmp_path, kind, changes, cause):
    with pytest.raises(fbmodel.SerializationError, match=f"cannot be built for text-generation: {cause}$"):
        build(save_checkpoint(tmp_path, kind, "ForCausalLM", **changes))


@pytest.mark.parametrize(
    ("head", "task"),
    [
        ("ForTokenClassification", "text-classification"),
        ("ForSequenceClassification", "token-classification"),
        ("ForMultipleChoice", "text-ranking"),
    ],
)
def test_a_head_is_not_taken_for_another_of_the_same_shape(tmp_path, head, task):
    with pytest.raises(ValidationError, match=f"is a Bert{head}, whose head was not trained for {task}"):
        build(save_checkpoint(tmp_path, "bert", head, num_hidden_layers=1), task)


def test_a_model_that_cannot_be_traced_gets_a_short_error(tmp_path, capfd):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    folder = save_checkpoint(tmp_path, "llama", "ForCausalLM", num_hidden_layers=1, rope_parameters=rope)
    capfd.readouterr()
    with pytest.raises(ValidationError, match=r"^[^\n]*cannot be built: [^\n]*\(at transformers/[^\n]*$"):
        build(folder)
    assert len("".join(capfd.readouterr()).splitlines()) < 10


def test_the_command_builds_an_overlay_and_reports_the_drift(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = save_checkpoint(
        tmp_path / "m", "bert", "ForSequenceClassification", num_hidden_layers=1, hidden_size=64
    )

    def command(*arguments, status=0):
        result = CliRunner().invoke(main, ["build", "m", *arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    result = command("base.fbm", "--quantize", "int8", "--dtype", "float16")
    assert "Checking it against PyTorch" in result.stderr
    assert all(word in result.stdout for word in ("quantize to int8", "same label"))
    weights = safetensors.load_file(folder / "model.safetensors")
    safetensors.save_file(
        weights | {"classifier.bias": torch.tensor([50.0, 0])}, folder / "model.safetensors"
    )
    report = json.loads(
        command("tuned.fbm", "--quantize", "int8", "--prepare", "--base", "base.fbm", "--json").stdout
    )
    assert (report["task"], report["tensor_bytes"] < (tmp_path / "base.fbm").stat().st_size / 4) == (
        "text-classification",
        True,
    )
    assert (
        TextModel("tuned.fbm").classify(["a", ("a", "pair")])
        == [pytest.approx({"LABEL_0": 1, "LABEL_1": 0})] * 2
    )
    for arguments, status in (
        ([f"{os.devnull}/m.fbm"], 3),
        (["m.onnx"], 2),
        (["x.fbm", "--base", "absent.fbm"], 3),
    ):
        assert "PyTorch" not in command(*arguments, status=status).stderr


def test_an_unknown_task_is_refused_with_the_names_that_there_are():
    with pytest.raises(fbmodel.ValidationError, match="no task 'sentence-similarity'; there are feature"):
        fbmodel.transformers.build("never-fetched", "sentence-similarity")
