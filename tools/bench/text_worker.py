"""One contender of the text benchmarks: `text_worker.py JOB CONTENDER MODEL`, which prints JSON.

It prints a first line as soon as it has its first answer, and imports nothing that it does not need by then.
"""

import json
import sys
import time

THREADS, BATCH, NEW_TOKENS, CONTEXTS = 2, 32, 48, (32, 1000)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def embedder(contender: str, model: str):
    """A contender that is an ONNX file has its tokenizer in the folder `model`."""
    if contender == "fbmodel":
        from fbmodel.text import TextModel

        return TextModel(model, THREADS).embed
    if contender == "sentence-transformers":
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(model, device="cpu").encode
    import numpy as np
    import onnxruntime
    import tokenizers

    tokenizer, options = (
        tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json"),
        onnxruntime.SessionOptions(),
    )
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()
    options.intra_op_num_threads = THREADS
    if contender.endswith("prepacked.onnx"):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(contender, options)

    def embed(texts: list[str]) -> np.ndarray:
        order, rows = np.argsort([-len(text) for text in texts]), np.empty((len(texts), 384), "f4")
        for start in range(0, len(texts), BATCH):
            encoded = tokenizer.encode_batch_fast([texts[row] for row in order[start : start + BATCH]])
            ids, mask = np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded])
            [tokens] = session.run(
                None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            )
            rows[order[start : start + BATCH]] = np.einsum("btw,bt->bw", tokens, mask.astype("f4"))
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    return embed


def embedding(contender: str, model: str, sentences: str = "") -> dict:
    embed = embedder(contender, model)
    embed(["What is the capital of France?"])
    print(flush=True)
    if not sentences:
        return {}
    with open(sentences) as lines:
        texts = lines.read().splitlines()
    embed(texts[:64])
    start, rows = time.perf_counter(), embed(texts)
    return {"seconds": time.perf_counter() - start, "rows": rows[:100].tolist()}


def generator(contender: str, model: str):
    """The first piece of its answer to QUESTION, and a function from a prompt's ids to their steps."""
    if contender == "fbmodel":
        from fbmodel.text import TextModel

        text = TextModel(model, THREADS)
        first = next(text.stream(QUESTION))
        return first, lambda ids: text._generator.tokens(ids, NEW_TOKENS + 1, eos_token_id=[])
    import onnxruntime_genai as genai

    network = genai.Model(model)
    tokenizer = genai.Tokenizer(network)

    def steps(ids: list[int]):
        options = genai.GeneratorParams(network)
        options.set_search_options(max_length=len(ids) + NEW_TOKENS + 1, min_length=len(ids) + NEW_TOKENS + 1)
        sequence = genai.Generator(network, options)
        sequence.append_tokens(ids)
        while not sequence.is_done():
            sequence.generate_next_token()
            yield sequence.get_next_tokens()[0]

    prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(QUESTION), add_generation_prompt=True))
    return tokenizer.decode([next(steps(prompt))]), steps


def generation(contender: str, model: str, timed: str = "") -> dict:
    first, steps = generator(contender, model)
    print(flush=True)
    report = {"first": first}
    for context in CONTEXTS if timed else ():
        times = [time.perf_counter() for _ in steps(list(range(100, 100 + context)))]
        report[context] = (times[-1] - times[0]) / (len(times) - 1)
    return report


if __name__ == "__main__":
    print(json.dumps({"embedding": embedding, "generation": generation}[sys.argv[1]](*sys.argv[2:])))
