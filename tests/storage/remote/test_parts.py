"""Slices, overlays and signatures, over a network."""

import re

import numpy as np
import pytest

import fbmodel
from tests.models import plain
from tests.serving.models import cache_files, flipped
from tests.support import optional
from tests.tuning import assert_answers, borrowed, forged, key_pair, random, save_pair, tuned

MATRIX = random(0, 1024, 512)


def bytes_asked(site):
    return sum(int(last) - int(first) + 1 for first, last in (re.findall(r"\d+", r) for r in site.requests))


@pytest.mark.parametrize("format", ["fbmodel", "safetensors", "gguf", "npz", "onnx", "pytorch"])
def test_a_slice_fetches_only_its_rows(site, format):
    path = site.folder / "m"
    if format == "pytorch":
        torch = optional("torch")
        torch.save({"w": torch.from_numpy(MATRIX)}, path)
    elif format == "onnx":
        optional("onnx")
        g = fbmodel.GraphBuilder()
        g.output(g.Neg(g.parameter("w", MATRIX)), "y")
        fbmodel.save(g.model(), path, format=format, external_data=True)
    else:
        fbmodel.save({"w": MATRIX}, path, format=format)
    part = fbmodel.load(f"{site.url}/m").tensors.slice("w")
    site.requests.clear()
    np.testing.assert_array_equal(part[512:640], MATRIX[512:640])
    assert (len(site.requests), bytes_asked(site)) == (1, MATRIX.nbytes // 8)
    np.testing.assert_array_equal(part[:, 64:128], MATRIX[:, 64:128])
    assert len(site.requests) == 2


@pytest.mark.parametrize("kind", ["npz", "a whole storage", "part of a storage"])
def test_a_tensor_from_a_remote_archive_is_checked(site, kind):
    path, wanted = site.folder / "m", MATRIX[:9] if kind == "part of a storage" else MATRIX
    if kind == "npz":
        fbmodel.save({"w": MATRIX}, path, format=kind)
    else:
        torch = optional("torch")
        torch.save({"w": torch.from_numpy(MATRIX)[: len(wanted)]}, path)
    np.testing.assert_array_equal(fbmodel.load(f"{site.url}/m").tensors["w"], wanted)
    path.write_bytes(flipped(path.read_bytes(), path.read_bytes().index(MATRIX[5].tobytes())))
    with pytest.raises(fbmodel.ChecksumError):
        fbmodel.load(f"{site.url}/m").tensors["w"]


def test_a_slice_of_a_compressed_array_or_from_a_real_server(site, real_http, bucket):
    np.savez_compressed(site.folder / "m.npz", w=MATRIX)
    fbmodel.save({"w": MATRIX}, site.folder / "m.fbm")
    fbmodel.save({"w": MATRIX}, f"{bucket.url}/m.fbm")
    for url in (f"{site.url}/m.npz", f"{real_http}/m.fbm", f"{bucket.url}/m.fbm"):
        np.testing.assert_array_equal(fbmodel.load(url).tensors.slice("w")[::100, 3:9], MATRIX[::100, 3:9])


@pytest.mark.parametrize("tag", ['"{}"', None])
def test_a_slice_never_comes_from_another_state_of_the_file(site, tag):
    site.tag, path = tag, site.folder / "m.fbm"
    fbmodel.save({"w": MATRIX}, path)
    part = fbmodel.load(f"{site.url}/m.fbm").tensors.slice("w")
    path.write_bytes(flipped(path.read_bytes(), -1))
    with pytest.raises(fbmodel.SerializationError, match="changed" if tag else "checksum"):
        part[-1]


@pytest.mark.parametrize("prepare", [False, True])
def test_remote_overlays_run_and_download_their_base_once(site, prepare):
    optional("onnxruntime")
    base, _ = save_pair(site.folder, prepare=prepare)
    fbmodel.save(tuned(2), site.folder / "second.fbm", base=base, prepare=prepare)
    fbmodel.verify(f"{site.url}/tuned.fbm?token=1")
    assert plain(fbmodel.load(f"{site.url}/tuned.fbm").model) == plain(tuned(1))
    assert_answers(fbmodel.compile(f"{site.url}/tuned.fbm"), 1)
    kept = {path: path.stat().st_ino for path in cache_files()}
    assert_answers(fbmodel.compile(f"{site.url}/second.fbm"), 2)
    assert (len(kept), len(cache_files())) == (2, 3)
    assert kept == {path: path.stat().st_ino for path in kept}
    assert_answers(fbmodel.load(f"{site.url}/tuned.fbm", base=base).graph_compile(), 1)
    assert_answers(fbmodel.load(site.folder / "tuned.fbm", base=f"{site.url}/base.fbm").graph_compile(), 1)


def test_a_remote_base_that_is_damaged_or_missing_is_named(site):
    base, _ = save_pair(site.folder)
    base.write_bytes(forged(base, "body"))
    with pytest.raises(fbmodel.ChecksumError, match=r"base\.fbm: what .* borrows as tensor 'body'"):
        fbmodel.load(f"{site.url}/tuned.fbm").tensors["body"]
    base.unlink()
    with pytest.raises(fbmodel.CorruptFileError, match=r"tensor 'table' from its base 'base\.fbm'"):
        fbmodel.load(f"{site.url}/tuned.fbm")


def test_an_overlay_is_written_edited_and_signed_in_a_bucket(bucket, tmp_path):
    private, public = key_pair(tmp_path)
    base, overlay = f"{bucket.url}/bases/a b.fbm", f"{bucket.url}/tuned.fbm"
    fbmodel.save(tuned(), base)
    fbmodel.save(tuned(1), overlay, base=base)
    fbmodel.edit(overlay, metadata={"k": 1})
    assert borrowed(overlay) == ["table", "body", "bias"]
    assert fbmodel.sign(overlay, private) == f"{overlay}.sig"
    fbmodel.verify(overlay, key=public)
    fbmodel.verify(bucket.folder / "tuned.fbm", key=public)
    with pytest.raises(fbmodel.SerializationError, match="its own base"):
        fbmodel.save(tuned(1), base, base=base)


def test_a_signed_remote_model_is_fetched_once_and_never_again(site):
    (private, public), (base, overlay) = key_pair(site.folder), save_pair(site.folder)
    with pytest.raises(fbmodel.SignatureError, match=r"no http.*/tuned\.fbm\.sig$"):
        fbmodel.load(f"{site.url}/tuned.fbm?token=1", key=public)
    fbmodel.sign(overlay, private)
    loaded = fbmodel.load(f"{site.url}/tuned.fbm?token=1", key=public)
    site.requests.clear()
    assert plain(loaded.model) == plain(tuned(1))
    assert not site.requests
    base.write_bytes(forged(base, "body"))
    with pytest.raises(fbmodel.SignatureError, match="'body'"):
        fbmodel.load(f"{site.url}/tuned.fbm", key=public)


@pytest.mark.parametrize("format", ["fbmodel", "safetensors", "gguf", "npz", "zip", "legacy"])
def test_opening_and_verifying_many_small_tensors_takes_few_requests(site, format):
    arrays = {f"t{n}": random(n, 32, 32) for n in range(300)}
    if format in ("zip", "legacy"):
        state = {name: (torch := optional("torch")).from_numpy(array) for name, array in arrays.items()}
        torch.save(state, site.folder / "m", _use_new_zipfile_serialization=format == "zip")
    else:
        fbmodel.save(arrays, site.folder / "m", format=format)
    fbmodel.verify(f"{site.url}/m")
    assert len(site.requests) <= 10


def test_a_redirect_loop_is_named(site):
    site.route = lambda path: (302, {"Location": path})
    with pytest.raises(fbmodel.SerializationError, match="redirects without end"):
        fbmodel.load(f"{site.url}/m")
