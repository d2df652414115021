"""One contender at one task: `tasks_worker.py CONTENDER TASK MODEL INPUTS`, which prints JSON.

INPUTS is a JSON list. It prints a first line as soon as it has answered the first of them, and imports
nothing that it does not need by then. An answer is a list of pairs, each a text and its score.
"""

import importlib
import json
import sys
import time

THREADS, BEST_LABELS = 2, 5
QUESTION, TOPICS = "What did the council approve?", ["politics", "sport", "cooking", "science"]


def fbmodel(task: str, path: str):
    if task == "image-classification":
        from fbmodel.vision import ImageModel

        images = ImageModel(path, THREADS)
        return lambda file: list(images.classify([file])[0].items())[:BEST_LABELS]
    if task == "automatic-speech-recognition":
        from fbmodel.speech import SpeechModel

        speech = SpeechModel(path, THREADS)
        return lambda file: [(speech.transcribe(file), 1)]
    from fbmodel.text import TextModel

    model = TextModel(path, THREADS)
    return {
        "token-classification": lambda text: [
            (f"{found.label} {found.start}:{found.end}", found.score) for found in model.entities([text])[0]
        ],
        "question-answering": lambda text: [((found := model.answer(QUESTION, text)).text, found.score)],
        "zero-shot-classification": lambda text: list(model.classify([text], labels=TOPICS)[0].items()),
        "summarization": lambda text: [(model.generate(text), 1)],
    }[task]


def transformers(task: str, folder: str):
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    if task == "summarization":
        network = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

        def summary(text: str) -> list:
            [ids] = network.generate(**tokenizer(text, return_tensors="pt"))
            return [(tokenizer.decode(ids, skip_special_tokens=True), 1)]

        return summary
    pipeline = transformers.pipeline(task, folder, device="cpu")

    def topics(text: str) -> list:
        found = pipeline(text, candidate_labels=TOPICS, batch_size=len(TOPICS))
        return list(zip(found["labels"], found["scores"], strict=True))

    return {
        "image-classification": lambda file: [
            (found["label"], found["score"]) for found in pipeline(file, top_k=BEST_LABELS)
        ],
        "automatic-speech-recognition": lambda file: [(pipeline(_samples(file))["text"], 1)],
        "token-classification": lambda text: [
            (f"{found['entity_group']} {found['start']}:{found['end']}", float(found["score"]))
            for found in pipeline(text, aggregation_strategy="first")
        ],
        "question-answering": lambda text: [
            ((found := pipeline(question=QUESTION, context=text))["answer"], found["score"])
        ],
        "zero-shot-classification": topics,
    }[task]


def _samples(path: str):
    """The pipeline would start the program ffmpeg for a file, which takes longer than this."""
    import wave

    import numpy as np

    with wave.open(path) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)


def import_torchvision() -> None:
    """PyPI's lacks its compiled operators beside a CPU build of torch. No workload calls them."""
    import torch

    try:
        importlib.import_module("torchvision")
    except RuntimeError:
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")
        importlib.import_module("torchvision")


def timm(task: str, folder: str):
    import_torchvision()
    import timm
    import torch
    from PIL import Image

    torch.set_num_threads(THREADS)
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    labels = timm.data.ImageNetInfo()

    @torch.inference_mode()
    def classify(file: str) -> list:
        best = network(prepare(Image.open(file).convert("RGB"))[None])[0].softmax(0).topk(BEST_LABELS)
        names = map(labels.index_to_description, best.indices.tolist())
        return list(zip(names, best.values.tolist(), strict=True))

    return classify


def faster_whisper(folder: str, precision: str):
    """With five beams, as the pipeline and the built file have."""
    # Its converter imports these if they are installed. Whoever only transcribes has neither.
    sys.modules.update(dict.fromkeys(("torch", "transformers")))
    from faster_whisper import WhisperModel

    model = WhisperModel(folder, "cpu", compute_type=precision, cpu_threads=THREADS)

    def transcribe(file: str) -> list:
        segments, _ = model.transcribe(file, beam_size=5, temperature=0, without_timestamps=True)
        return [("".join(segment.text for segment in segments), 1)]

    return transcribe


def main(contender: str, task: str, model: str, inputs: str) -> dict:
    name, _, precision = contender.partition(", ")
    if name == "faster-whisper":
        answer = faster_whisper(model, precision or "float32")
    else:
        answer = {"fbmodel": fbmodel, "transformers": transformers, "timm": timm}[name](task, model)
    first, *others = json.loads(inputs)
    answers = [answer(first)]
    print(flush=True)
    start = time.perf_counter()
    answers += map(answer, others)
    return {"seconds": (time.perf_counter() - start) / max(len(others), 1), "answers": answers}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
