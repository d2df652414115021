"""`TextModel`, `ImageModel` and `SpeechModel` on a model from a store."""

import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fbmodel
from fbmodel.serving import ModelStore
from fbmodel.serving import store as store_module
from fbmodel.speech import SpeechModel
from fbmodel.text import TextModel
from fbmodel.text.stepping.decoder import Decoder
from tests.serving.models import BUILT, save_scaling
from tests.serving.tasks import GOLDEN, TOPICS, picture, save_entailment
from tests.support import optional

for package in ("onnxruntime", "tokenizers", "jinja2"):
    optional(package)

PROMPT = "a bad cab had a head " * 4


@pytest.fixture
def store(tmp_path):
    for name, path in (GOLDEN | BUILT).items():
        shutil.copy(path, tmp_path / f"{name}.fbm")
    return ModelStore(tmp_path, threads=1, max_models=2, prompt_cache=1 << 20)


@pytest.fixture
def compiles(monkeypatch):
    methods, compile_model = [], store_module.compile_model

    def counted(model, origin, request, **options):
        methods.append(request.method)
        return compile_model(model, origin, request, **options)

    monkeypatch.setattr(store_module, "compile_model", counted)
    return methods


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


def chatted(served):
    """Its text, and how many tokens of the prompt were remembered."""
    generation = TextModel(served)._generator.start(PROMPT, max_tokens=8, temperature=0)
    return "".join(generation), generation.cached_tokens


def replace_chat(store, **assets):
    model = fbmodel.load(BUILT["chat"]).model
    name = next(name for name in model.tensors if name.endswith("v_proj.weight"))
    model.module.slot(name).value = -8 * model.tensors[name]
    model.assets.update(assets)
    fbmodel.save(model, path := f"{store.directory}/chat.fbm")
    return path


def test_all_callers_share_one_compilation_and_its_prompts(store, compiles):
    served = store.get("chat")
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(TextModel, [served] * 4))
    assert len({model._generator for model in models}) == 1
    expected = TextModel(BUILT["chat"], 1).generate(PROMPT, 8, 0)
    assert chatted(store.get("chat")) == (expected, 0)
    assert chatted(store.get("chat")) == (expected, len(models[0]._generator.prompt_ids(PROMPT)) - 1)
    assert compiles == ["forward"]


def test_only_callers_with_one_salt_share_prompts(store, monkeypatch):
    read, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda *given: read.append(given[2].size) or step(*given))
    for salt in ("anna", "tom", None, "anna", "tom", None):
        TextModel(store.get("chat")).generate(PROMPT, 1, cache_salt=salt)
    assert read == [len(TextModel(store.get("chat"))._generator.prompt_ids(PROMPT))] * 3 + [1] * 3
    with pytest.raises(fbmodel.ValidationError, match="cache_salt must be a string"):
        TextModel(store.get("chat")).generate(PROMPT, cache_salt=7)


def test_an_encoder_and_a_decoder_need_no_forward(store, compiles):
    sound = np.sin(np.arange(16000, dtype=np.float32)), 16000
    expected = SpeechModel(GOLDEN["speech"], 1).transcribe(sound)
    assert store.get("speech").method == "encode"
    for served in (store.get("speech"), store.get("speech:decode")):
        assert SpeechModel(served).transcribe(sound) == expected
    assert compiles == ["encode", "decode"]
    with pytest.raises(fbmodel.FbmodelError, match="forward"):
        store.get("speech", "forward")


def test_pictures_and_zero_shot_labels(store, tmp_path):
    image_model = optional("fbmodel.vision").ImageModel
    expected = image_model(GOLDEN["images"], 1).classify(picture(0))
    assert image_model(store.get("images")).classify(picture(0)) == [pytest.approx(expected[0], abs=1e-5)]
    save_entailment(path := tmp_path / "entailment.fbm")
    first, second = (TextModel(store.get("entailment")) for _ in range(2))
    assert first.classify("a", labels=TOPICS) == TextModel(path, 1).classify("a", labels=TOPICS)
    assert first._zero_shot() is second._zero_shot()


def test_a_replaced_model_has_its_own_prompts_and_frees_the_old(store, without_collector):
    old = store.get("chat")
    before, _ = chatted(old)
    path = replace_chat(store)
    after = TextModel(path, 1).generate(PROMPT, 8, 0)
    assert (chatted(store.get("chat")), after == before) == ((after, 0), False)
    text, remembered = chatted(old)
    assert (text, remembered > 0) == (before, True)
    of_both, engine = store._memory.used, weakref.ref(old._executable)
    del old
    assert (2 * store._memory.used, engine()) == (of_both, None)


@pytest.mark.parametrize("leaves_a_stream", [False, True])
def test_an_evicted_model_gives_its_memory_back(store, without_collector, leaves_a_stream):
    text, _ = chatted(store.get("chat"))
    if leaves_a_stream:
        assert next(TextModel(store.get("chat")).stream("cab", 50, 0, eos_token_id=[]))
    engine = weakref.ref(store.get("chat")._executable)
    assert store._memory.used > 0
    store.get("embedder"), store.get("ranker")
    assert (store._memory.used, engine()) == (0, None)
    assert chatted(store.get("chat")) == (text, 0)


def test_a_replacement_that_cannot_chat_leaves_the_old_version(store):
    text, _ = chatted(store.get("chat"))
    replace_chat(store, **{"tokenizer.json": b"{"})
    assert chatted(store.get("chat"))[0] == text


def test_the_limits_are_for_all_of_a_stores_models(store, tmp_path):
    chatted(store.get("chat"))
    shutil.copy(BUILT["chat"], tmp_path / "twin.fbm")
    small = ModelStore(tmp_path, threads=1, prompt_cache=store._memory.used)
    remembered = [chatted(small.get(name))[1] > 0 for name in ("chat", "chat", "twin", "chat")]
    assert remembered == [False, True, False, False]
    with pytest.raises(fbmodel.LimitError, match="key_value_memory"):
        chatted(ModelStore(tmp_path, threads=1, key_value_memory=1000).get("chat"))
    with pytest.raises(ValueError, match="prompt_cache must be"):
        ModelStore(tmp_path, prompt_cache=-1)


def test_what_does_not_fit_is_refused(store, tmp_path):
    TextModel(chat := store.get("chat"))
    with pytest.raises(fbmodel.ValidationError, match=r"use fbmodel\.text\.TextModel"):
        SpeechModel(chat)
    for options in ({"threads": 1}, {"prompt_cache": 0}):
        with pytest.raises(ValueError, match="give those to the ModelStore"):
            TextModel(chat, **options)
    save_scaling(tmp_path / "plain.fbm", 2)
    with pytest.raises(fbmodel.ValidationError, match="plain: is not a text model"):
        TextModel(store.get("plain"))
