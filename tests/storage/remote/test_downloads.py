"""Compiling and prefetching a remote model, which go through the cache."""

import gc
import os

import numpy as np
import pytest

import fbmodel
from tests.serving.models import X, cache_files, cache_is_mapped, factor_of, flipped, replace, scaling
from tests.support import optional

optional("onnxruntime")
describe = optional("fbmodel.runtime.entry_reader").describe


def save_large(path, factor, **options):
    """A `scaling` model whose weights lie past the first bytes of the file, which opening it fetches."""
    model = scaling(factor)
    padded = fbmodel.Model({"padding": np.ones(100_000, np.uint8)}, module=model.module)
    fbmodel.save(padded, path, **options)


def requests_of(site, action):
    site.requests.clear()
    return action(), len(site.requests)


def test_compiling_downloads_once_and_maps_the_copy(site):
    save_large(site.folder / "m.fbm", 2)
    url = f"{site.url}/m.fbm?signature=secret"
    first, second = fbmodel.load(url), fbmodel.load(url)
    for loaded, expected in ((first, 1), (first, 0), (second, 0)):
        run, requests = requests_of(site, loaded.graph_compile)
        assert (factor_of(run.run(X)), requests, cache_is_mapped()) == (2, expected, True)
    [entry] = cache_files()
    assert (entry.suffix, describe(str(entry))) == (".download", {"source": f"{site.url}/m.fbm"})


def test_an_entry_borrows_from_the_download_of_a_model_on_s3(bucket, monkeypatch, caplog):
    save_large(bucket.folder / "m.fbm", 2)
    assert fbmodel.load(f"{bucket.url}/m.fbm").graph_compile_ahead()
    download, entry = sorted(cache_files(), key=lambda file: file.suffix)
    assert (download.suffix, entry.stat().st_size < 4000) == (".download", True)
    monkeypatch.setattr("fbmodel.runtime.compiling.compile_in_memory", None)  # Only the entry may answer.
    for downloads in (0, 1):
        loaded = fbmodel.load(f"{bucket.url}/m.fbm")
        bucket.calls.clear()
        assert (factor_of(loaded.graph_compile().run(X)), len(bucket.calls), caplog.text) == (
            2,
            downloads,
            "",
        )
        download.unlink()


def test_an_entry_keeps_no_credentials(site):
    save_large(site.folder / "m.fbm", 2)
    assert fbmodel.load(f"{site.url}/m.fbm?signature=secret").graph_compile_ahead()
    assert [b"secret" in file.read_bytes() for file in cache_files()] == [False, False]


@pytest.mark.parametrize("server", [{}, {"tag": None}, {"ranges": "ignored"}], ids=str)
def test_a_changed_file_is_fetched_anew(site, server):
    vars(site).update(server)
    for factor in (2, 3):
        save_large(site.folder / "m.fbm", factor)
        assert factor_of(fbmodel.load(f"{site.url}/m.fbm").graph_compile().run(X)) == factor
        assert fbmodel.load(f"{site.url}/m.fbm").graph_compile_ahead()


@pytest.mark.parametrize("tag", ['"{}"', None])
@pytest.mark.parametrize("fault", ["replaced", "damaged"])
def test_a_wrong_download_is_refused_and_not_kept(site, tag, fault):
    site.tag, path = tag, site.folder / "m.fbm"
    save_large(path, 2)
    if fault == "damaged":
        replace(path, flipped(path.read_bytes(), -100))
    loaded = fbmodel.load(f"{site.url}/m.fbm")
    if fault == "replaced":
        save_large(path, 3)
    with pytest.raises(fbmodel.SerializationError, match="changed" if fault == "replaced" else "checksum"):
        loaded.graph_compile()
    assert cache_files() == []


def test_a_download_is_not_described_by_its_own_metadata(site):
    save_large(site.folder / "m.fbm", 2, metadata={"description": "a small model"})
    fbmodel.load(f"{site.url}/m.fbm").prefetch()
    assert [describe(str(entry)) for entry in cache_files()] == [{"source": f"{site.url}/m.fbm"}]


@pytest.mark.parametrize("damage", ["data", "index", "cut", "empty", "bare copy"])
def test_a_damaged_copy_is_downloaded_again(site, damage):
    save_large(site.folder / "m.fbm", 2)
    fbmodel.load(f"{site.url}/m.fbm").prefetch()
    [entry] = cache_files()
    data, bare = entry.read_bytes(), (site.folder / "m.fbm").read_bytes()
    damaged = {"data": flipped(data, -1000), "index": flipped(data, 100), "cut": data[:-1], "bare copy": bare}
    replace(entry, damaged.get(damage, b""))
    run, requests = requests_of(site, fbmodel.load(f"{site.url}/m.fbm").graph_compile)
    assert (factor_of(run.run(X)), requests) == (2, 1)


def test_without_room_in_the_cache_the_weights_are_read_into_memory(site, monkeypatch, caplog):
    save_large(site.folder / "m.fbm", 2)
    monkeypatch.setenv("FBMODEL_CACHE_LIMIT", "1kB")
    assert factor_of(fbmodel.load(f"{site.url}/m.fbm").graph_compile().run(X)) == 2
    assert "not kept in the cache" in caplog.text


def test_external_data_of_an_onnx_file_is_downloaded_once(site):
    save_large(site.folder / "m.onnx", 2, external_data=True)
    fbmodel.load(f"{site.url}/m.onnx").graph_compile()
    run, requests = requests_of(site, fbmodel.load(f"{site.url}/m.onnx").graph_compile)
    assert (factor_of(run.run(X)), requests, len(cache_files())) == (2, 0, 1)


@pytest.mark.parametrize("file", ["m.fbm", "m.safetensors"])
def test_prefetched_tensors_cost_no_later_request(site, file):
    arrays = {name: np.full(100_000, index, np.uint8) for index, name in enumerate("abc")}
    fbmodel.save(arrays, site.folder / file)
    loaded = fbmodel.load(f"{site.url}/{file}")
    assert requests_of(site, lambda: loaded.prefetch(["b"]))[1] == 1
    assert cache_files() == []
    assert [requests_of(site, lambda n=name: loaded.tensors[n][0]) for name in "bc"] == [(1, 0), (2, 1)]
    loaded.prefetch()
    assert [requests_of(site, lambda n=name: loaded.tensors[n][0]) for name in "ac"] == [(0, 0), (2, 0)]


def test_a_loaded_model_never_runs_the_entry_of_the_file_that_replaced_it(site):
    site.tag, path = None, site.folder / "m.fbm"
    long_index = {f"key {number}": number for number in range(5000)}
    save_large(path, 2, metadata=long_index)
    old, expected = fbmodel.load(f"{site.url}/m.fbm"), fbmodel.load(path).content_hash
    save_large(path, 3, metadata=long_index)
    assert fbmodel.load(f"{site.url}/m.fbm").graph_compile_ahead()
    assert old.content_hash == expected
    with pytest.raises(fbmodel.SerializationError, match="changed"):
        old.graph_compile()


def test_a_stale_copy_is_unmapped_before_it_is_replaced(site, monkeypatch):
    """Windows removes no file that is mapped."""
    save_large(site.folder / "m.fbm", 2)
    fbmodel.load(f"{site.url}/m.fbm").prefetch()
    gc.collect()
    save_large(site.folder / "m.fbm", 3)
    [entry], unlink, was_mapped = cache_files(), os.unlink, []

    def watched_unlink(path, **options):
        if os.fspath(path) == str(entry):
            was_mapped.append(cache_is_mapped())
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", watched_unlink)
    fbmodel.load(f"{site.url}/m.fbm").prefetch()
    assert was_mapped == [False]


def test_a_downloaded_tensor_is_as_aligned_as_in_its_file(site):
    fbmodel.save({"w": np.ones(100_000, np.uint8)}, site.folder / "m.fbm", alignment=4096)
    loaded = fbmodel.load(f"{site.url}/m.fbm")
    loaded.prefetch()
    assert (loaded.tensors["w"].ctypes.data % 4096, cache_is_mapped()) == (0, True)
