"""Twenty fine-tunes of MiniLM as overlays, an edit as an overlay, and a slice of a remote matrix.

Each fine-tune is MiniLM with its `tokenizer.json`, and with two of its 384 x 384 matrices changed. The base
and the overlays are prepared. The limit of disk and memory is the base plus the changed tensors.

Rows:
- bytes on disk: the base, the overlays and the cache, after all have answered. safetensors has one file for
  each fine-tune.
- memory: the PSS that one process gains as all answer once, on 32 tokens and one thread; ours through a
  `ModelStore`. ONNX Runtime opens each fine-tune's own files. "Shared by hand" has the ONNX files edited to
  name one data file, with prepacking off.
- first answer: as in inference.py, warm, beside the same fine-tune as a whole prepared file.
- write: from a model in private memory to a new file, with the base in the page cache.
- a chat template: `edit` of one metadata value, in a model that also has 128,000 tokens there. Reads are
  those that reach the disk, read-ahead included.
- bytes sent: by a loopback server, from opening a file with a 4096 x 4096 matrix to its slice.
"""

import ctypes
import http.server
import os
import re
import shutil
import threading
from pathlib import Path

import numpy as np

from tools.bench import models
from tools.bench.driving import started
from tools.bench.measure import best_time, evict, isolated, keep_best, memory, read_plainly
from tools.bench.routes import EXTERNAL, Route

TUNES = 20
WHOLE, BY_HAND = "fbmodel, whole file", "ONNX Runtime, shared by hand"
DISK, MEMORY = f"bytes on disk and in the cache: {TUNES} fine-tunes", f"memory: {TUNES} fine-tunes answering"
FIRST_ANSWER = "first answer: one fine-tune"
WRITES = {False: "write: one fine-tune", True: "write: one prepared fine-tune"}
EDIT_WRITES, EDIT_READS = "bytes written: a chat template, 1 GiB", "bytes read: a chat template, 1 GiB"
SLICE = "bytes sent: an eighth of a remote matrix's rows"


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    source, place = models.served(folder, [models.MINILM])[models.MINILM], folder / "overlays"
    shutil.rmtree(place, ignore_errors=True)
    (place / "models").mkdir(parents=True)
    variables = {"FBMODEL_CACHE_DIR": str(place / "cache")}
    try:
        results = {DISK: isolated(write_tunes, source, place, variables=variables)}
        os.sync()
        for _ in range(rounds):
            for name in ("fbmodel", EXTERNAL, BY_HAND):
                keep_best(results, MEMORY, name, isolated(hold_all, source, place, name, variables=variables))
        results[MEMORY]["limit"] = results[DISK]["limit"]
        files = [*(place / "models").iterdir(), *(place / "cache").rglob("*")]
        results[DISK]["fbmodel"] = sum(path.stat().st_size for path in files if path.is_file())
        _first_answers(results, source, place, 4 * rounds)
        for _ in range(rounds):
            for prepare, row in WRITES.items():
                for name in ("fbmodel", WHOLE):
                    keep_best(results, row, name, isolated(write_time, source, place, name != WHOLE, prepare))
        return results | isolated(edit_template, place) | isolated(slice_remotely, place)
    finally:
        shutil.rmtree(place)


def _first_answers(results: dict, source: Path, place: Path, rounds: int) -> None:
    files = {"fbmodel": place / "models/0.fbm", WHOLE: place / "whole.fbm"}
    routes = {name: Route(name, "fbmodel", path, place / "cache", {}) for name, path in files.items()}
    for path in (*files.values(), place / "models/base.fbm"):
        evict(path)
        read_plainly(path)
    with started(routes[WHOLE], source) as worker:
        expected = worker.answer()
    for _ in range(rounds):
        for name, route in routes.items():
            with started(route, source) as worker:
                worker.check(expected)
                keep_best(results, FIRST_ANSWER, name, worker.first_answer)


def _tuned(source: str, number: int | None) -> tuple:
    """MiniLM with its tokenizer, and with two of the last layer's attention matrices changed."""
    from huggingface_hub import hf_hub_download

    import fbmodel

    model = fbmodel.load(f"{source}/model.fbm", mode="read").model
    model.assets["tokenizer.json"] = Path(hf_hub_download(models.MINILM_REPO, "tokenizer.json")).read_bytes()
    squares = [name for name in model.tensors if model.tensors.info(name).shape == (384, 384)]
    changed = [] if number is None else squares[-2:]
    for name in changed:
        noise = np.random.default_rng(number).standard_normal((384, 384), "f4") / 100
        model.module[name] = model.tensors[name] + noise
    return model, changed


def write_tunes(source: str, place: str) -> dict:
    """Returns the bytes that safetensors takes, and those of the base and the changes."""
    import onnx
    from safetensors.numpy import save_file

    import fbmodel

    base = f"{place}/models/base.fbm"
    sizes = {"limit": fbmodel.save(_tuned(source, None)[0], base, prepare=True).total_bytes, "safetensors": 0}
    os.link(f"{source}/model.onnx.data", f"{place}/model.onnx.data")
    for number in range(TUNES):
        model, changed = _tuned(source, number)
        fbmodel.save(model, f"{place}/models/{number}.fbm", prepare=True, base=base)
        sizes["limit"] += sum(model.tensors[name].nbytes for name in changed)
        save_file(dict(model.tensors), weights := f"{place}/tuned.safetensors")
        sizes["safetensors"] += os.path.getsize(weights)
        fbmodel.save(model, f"{place}/{number}.onnx", external_data=True, allow_loss=True)
        shared = onnx.load(f"{source}/model.onnx", load_external_data=False)
        for tensor in (tensor for tensor in shared.graph.initializer if tensor.name in changed):
            tensor.CopyFrom(onnx.numpy_helper.from_array(model.tensors[tensor.name], tensor.name))
        onnx.save(shared, f"{place}/{number}.shared.onnx")
    fbmodel.save(_tuned(source, 0)[0], f"{place}/whole.fbm", prepare=True)
    return sizes


def hold_all(source: str, place: str, contender: str) -> int:
    """The growth of the proportional set size, with the libraries imported."""
    import onnxruntime

    from fbmodel.serving import ModelStore

    inputs, before = models.inputs_with_rows(Path(source), 32), memory("self", "Pss")
    if contender == "fbmodel":
        store = ModelStore(f"{place}/models", threads=1)
        answers = [next(iter(store.get(str(number)).run(inputs).values())) for number in range(TUNES)]
    else:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_mem_pattern = 1, False
        # Only unpacked weights stay in the one mapped file that these models all name.
        options.add_session_config_entry("session.disable_prepacking", str(int(contender == BY_HAND)))
        suffix = "shared.onnx" if contender == BY_HAND else "onnx"
        sessions = [onnxruntime.InferenceSession(f"{place}/{n}.{suffix}", options) for n in range(TUNES)]
        answers = [session.run(None, inputs)[0] for session in sessions]
        ctypes.CDLL(None).malloc_trim(0)
    assert len({answer.tobytes() for answer in answers}) == TUNES
    return memory("self", "Pss") - before


def write_time(source: str, place: str, as_overlay: bool, prepare: bool) -> float:
    import fbmodel

    model, target, base = _tuned(source, 0)[0], Path(place, "written.fbm"), f"{place}/base.fbm"
    fbmodel.save(_tuned(source, None)[0], base, prepare=prepare)
    os.sync()
    return best_time(
        lambda: fbmodel.save(model, target, prepare=prepare, base=base if as_overlay else None),
        lambda: target.unlink(missing_ok=True),
        budget=1,
    )


def edit_template(place: str) -> dict:
    """Reads are those that reach the disk. The model has a vocabulary, as a GGUF file does."""
    import fbmodel

    base, target = Path(place, "large.fbm"), Path(place, "edited.fbm")
    random = np.random.default_rng(0)
    weights = {
        f"w{n}": fbmodel.LazyTensor("f4", (2048, 2048), lambda: random.random((2048, 2048), "f4"))
        for n in range(64)
    }
    metadata = {"tokens": [f"token {n}" for n in range(128_000)], "chat_template": "{{ old }}" * 300}
    fbmodel.save(weights, base, metadata=metadata)
    results: dict = {EDIT_WRITES: {"limit": 1_000_000}, EDIT_READS: {}}
    for name, options in ((WHOLE, {}), ("fbmodel", {"base": base})):
        evict(base)
        before = _bytes_read()
        fbmodel.edit(base, metadata={"chat_template": "{{ new }}" * 300}, output=target, **options)
        results[EDIT_READS][name] = _bytes_read() - before
        results[EDIT_WRITES][name] = target.stat().st_size
        assert fbmodel.load(target).metadata["chat_template"].startswith("{{ new }}")
    return results


def _bytes_read() -> int:
    return int(re.search(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[1])


def slice_remotely(place: str) -> dict:
    """All that the server sends, from opening the file on."""
    import fbmodel

    matrix, sent = np.random.default_rng(0).random((4096, 4096), "f4"), []
    fbmodel.save({"w": matrix}, path := Path(place, "matrix.fbm"))
    content = path.read_bytes()

    class Ranges(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            sent.append(len(body := content[start : last + 1]))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments: object) -> None:
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Ranges) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        part = fbmodel.load(f"http://127.0.0.1:{server.server_port}/matrix.fbm").tensors.slice("w")[1536:2048]
        server.shutdown()
    np.testing.assert_array_equal(part, matrix[1536:2048])
    return {SLICE: {"fbmodel": sum(sent), "limit": part.nbytes}}
