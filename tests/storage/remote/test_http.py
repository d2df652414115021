import json
import os
import socket
import time
import unittest.mock
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fbmodel
from fbmodel.errors import ChecksumError, CorruptFileError, SerializationError, UnsupportedFormatError
from fbmodel.storage import open_input
from fbmodel.storage.remote import http_client, read_ahead
from tests.support import optional

ARRAYS = {name: np.arange(100_000, dtype=np.float32) + shift for shift, name in enumerate("abc")}
OTHERS = ARRAYS | {"c": -ARRAYS["c"]}


def assert_holds_the_arrays(url):
    tensors = fbmodel.load(url).tensors
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)
        assert not tensors[name].flags.writeable


@pytest.mark.parametrize("suffix", ["fbm", "safetensors", "gguf", "npz", "pt"])
def test_every_format_from_a_real_server(real_http, tmp_path, suffix):
    path = tmp_path / f"m.{suffix}"
    if suffix == "pt":
        torch = optional("torch")
        torch.save({name: torch.from_numpy(array) for name, array in ARRAYS.items()}, path)
    else:
        fbmodel.save(ARRAYS, path)
    os.utime(path, (1e9, 1e9))
    assert open_input(f"{real_http}/{path.name}").version
    assert fbmodel.identify(f"{real_http}/{path.name}") == fbmodel.identify(path)
    assert_holds_the_arrays(f"{real_http}/{path.name}")
    fbmodel.convert(f"{real_http}/{path.name}", tmp_path / "copy.fbm")
    assert_holds_the_arrays(tmp_path / "copy.fbm")


@pytest.mark.parametrize("name", ["m.fbm", "m.safetensors", "m.gguf"])
def test_opening_costs_one_request_and_a_tensor_one_more(site, name):
    fbmodel.save(ARRAYS, site.folder / name)
    tensors = fbmodel.load(f"{site.url}/{name}").tensors
    assert [tensors.info(name).nbytes for name in tensors] == [400_000] * 3
    assert site.requests == ["bytes=0-65535"]
    assert tensors["b"][0] == 1
    ((first, last),) = [map(int, span.removeprefix("bytes=").split("-")) for span in site.requests[1:]]
    assert last + 1 - first == 400_000


def test_a_damaged_tensor_fails_its_checksum(site):
    path = site.folder / "m.fbm"
    fbmodel.save(ARRAYS, path)
    path.write_bytes(path.read_bytes().replace(ARRAYS["c"].tobytes(), OTHERS["c"].tobytes()))
    with pytest.raises(ChecksumError, match="'c'"):
        fbmodel.load(f"{site.url}/m.fbm").tensors["c"]


@pytest.mark.parametrize(
    "manner",
    [
        {"ranges": "ignored"},
        {"ranges": "ignored", "sized": False},
        {"range_step": 4096},
        {"tag": None},
        {"faults": [503, None, "cut"]},
        {"faults": [None, "cut"], "sized": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["m.fbm", "m.safetensors"])
def test_a_poor_server_still_gives_the_right_bytes(site, manner, name):
    fbmodel.save(ARRAYS, site.folder / name)
    vars(site).update(manner, faults=list(manner.get("faults", [])))
    assert_holds_the_arrays(f"{site.url}/{name}")


def test_a_server_that_ignores_ranges_is_asked_for_the_file_once(site):
    fbmodel.save(ARRAYS, site.folder / "m.fbm")
    site.ranges = "ignored"
    tensors = fbmodel.load(f"{site.url}/m.fbm").tensors
    with ThreadPoolExecutor(3) as pool:
        assert [array[0] for array in pool.map(tensors.get, "abc")] == [0, 1, 2]
    assert site.requests.count(None) == 1


@pytest.mark.parametrize("manner", [{}, {"ranges": "ignored"}, {"tag": None, "dated": True}], ids=str)
@pytest.mark.parametrize("replacement", [OTHERS, {}], ids=["same size", "shorter"])
def test_a_replaced_file_is_noticed(site, manner, replacement):
    path, url = site.folder / "m.safetensors", f"{site.url}/m.safetensors"
    vars(site).update(manner)
    fbmodel.save(ARRAYS, path)
    os.utime(path, (1e9, 1e9))
    tensors, version = fbmodel.load(url).tensors, open_input(url).version
    assert version == open_input(url).version != ""
    fbmodel.save(replacement, path)
    with pytest.raises(SerializationError, match="changed while"):
        tensors["c"]
    assert open_input(url).version != version


@pytest.mark.parametrize("tag", [None, 'W/"same"'])
def test_without_a_version_two_files_are_never_mixed(site, tag):
    site.tag = tag
    for name in ("m.fbm", "m.safetensors"):
        fbmodel.save(ARRAYS, site.folder / name)
    assert open_input(f"{site.url}/m.fbm").version == ""
    ours, started, waiting = (
        fbmodel.load(f"{site.url}/m.{s}").tensors for s in ["fbm", *["safetensors"] * 2]
    )
    started["a"]
    for name in ("m.fbm", "m.safetensors"):
        fbmodel.save({key: -array for key, array in ARRAYS.items()}, site.folder / name)
    np.testing.assert_array_equal(started["c"], ARRAYS["c"])
    with pytest.raises(SerializationError, match="changed while"):
        waiting["c"]
    with pytest.raises(ChecksumError):
        ours["c"]


def test_shards_are_found_beside_their_index(site):
    homes = {name: f"part {name}#1.safetensors" for name in ARRAYS}
    for name, home in homes.items():
        fbmodel.save({name: ARRAYS[name]}, site.folder / home)
    (site.folder / "index.json").write_text(json.dumps({"weight_map": homes}))
    assert_holds_the_arrays(f"{site.url}/index.json?from=a/b")
    (site.folder / homes["b"]).unlink()
    with pytest.raises(CorruptFileError, match=r"part b.*missing"):
        fbmodel.load(f"{site.url}/index.json")


def test_the_parts_of_a_gguf_file_are_found_from_an_escaped_url(site):
    for number, name in enumerate(ARRAYS):
        part, metadata = f"é 1-{number + 1:05}-of-00003.gguf", {"split.no": number, "split.count": 3}
        fbmodel.save({name: ARRAYS[name]}, site.folder / part, metadata=metadata)
    assert_holds_the_arrays(f"{site.url}/%C3%A9%201-00001-of-00003.gguf?from=a/b")


def test_cow_tensors_are_writable(site):
    fbmodel.save(ARRAYS, site.folder / "m.safetensors")
    tensors = fbmodel.load(f"{site.url}/m.safetensors", mode="cow").tensors
    tensors["b"][0] = -5
    assert tensors["b"][0] == -5


@pytest.mark.parametrize("tag", ['"{}"', None])
def test_cow_weights_inside_an_onnx_file_are_writable(site, tag):
    optional("onnx")
    site.tag, g = tag, fbmodel.GraphBuilder()
    g.output(g.Neg(g.parameter("w", ARRAYS["b"])), "y")
    fbmodel.save(g.model(), site.folder / "m.onnx")
    tensors = fbmodel.load(f"{site.url}/m.onnx", mode="cow").tensors
    tensors["w"][0] = -5
    assert tensors["w"][:2].tolist() == [-5, 2]


def test_kept_ranges_and_a_local_copy_spare_requests(site):
    (site.folder / "blob").write_bytes(bytes(range(256)) * 1000)
    source = open_input(f"{site.url}/blob", "cow")
    with source.keeping():
        source.read(128_000, 3)[:] = 9
    assert source.read(128_000, 3).tolist() == [0, 1, 2]
    assert not source.has_copy
    source.read_from(open_input(site.folder / "blob"))
    assert source.read(128_005, 1).tolist() == [5]
    assert (source.has_copy, len(site.requests)) == (True, 2)


@pytest.mark.parametrize("suffix", ["fbm", "safetensors", "pt"])
@pytest.mark.parametrize("job", ["prefetch", "convert", "state_dict"])
def test_neighbouring_tensors_come_in_few_requests(site, suffix, job):
    arrays = {f"w{number}": np.full(1000 + number, number, "f4") for number in range(300)}
    arrays["large"], path = np.arange(5_000_000, dtype="f4"), site.folder / f"m.{suffix}"
    if suffix == "pt" or job == "state_dict":
        torch = optional("torch")
    if suffix == "pt":
        torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path)
    else:
        fbmodel.save(arrays, path)
    url = f"{site.url}/{path.name}"
    if job == "prefetch":
        (loaded := fbmodel.load(url)).prefetch(reversed(arrays))
        found = loaded.tensors
    elif job == "convert":
        fbmodel.convert(url, site.folder / "copy.gguf")
        found = fbmodel.load(site.folder / "copy.gguf").tensors
    else:
        found = fbmodel.torch.state_dict(url)
        found["w0"] += 0
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array)
    spans = [map(int, span.removeprefix("bytes=").split("-")) for span in site.requests]
    assert len(spans) <= 16
    assert sum(last - first for first, last in spans) < 1.05 * path.stat().st_size


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(1, 900))), st.randoms(use_true_random=False))
def test_reading_ahead_gives_the_right_bytes_in_any_order(ranges, chance):
    content = np.random.default_rng(0).integers(0, 256, 6000, np.uint8)
    reads = [*ranges, *ranges[:2], (17, 4000)]
    chance.shuffle(reads)
    with unittest.mock.patch.multiple(read_ahead, MERGED_BYTES=256, NEAR_BYTES=40, _MOST_HELD=9):
        ahead = read_ahead.ReadAhead(ranges, lambda offset, size: content[offset : offset + size].copy())
        for offset, size in reads:
            assert ahead.read(offset, size).tobytes() == content[offset : offset + size].tobytes()
            assert len(ahead._held) <= 9
        ahead.close()


@pytest.mark.parametrize(
    "fault",
    [(429, {"Retry-After": "1"}), (429, {"RateLimit": '"resolvers";r=0;t=1'}), 408, "silent"],
    ids=str,
)
def test_a_passing_fault_is_waited_out(site, monkeypatch, fault):
    monkeypatch.setattr(http_client, "_SILENCE_SECONDS", 2)
    fbmodel.save(ARRAYS, site.folder / "m.fbm")
    site.faults, start = [None, fault], time.monotonic()
    assert_holds_the_arrays(f"{site.url}/m.fbm")
    assert not isinstance(fault, tuple) or time.monotonic() - start > 0.9


def test_a_limit_that_lasts_too_long_is_named_and_not_blamed_on_credentials(site):
    site.faults = [(429, {"Retry-After": "3600"})]
    with pytest.raises(SerializationError, match=r"429 Too Many Requests; try again in 3,600 s$"):
        fbmodel.load(f"{site.url}/m.fbm")


def test_a_signed_url_and_its_redirect_are_sent_as_given(site):
    fbmodel.save(ARRAYS, site.folder / "é 1%.fbm")
    signed = "/%C3%A9%201%25.fbm?credential=a%2Fb%3Ac%7e&x=%3d+"
    site.route = lambda path: (302, {"Location": signed}) if path.startswith("/start") else None
    assert_holds_the_arrays(f"{site.url}/start%2Fhere?sig=%2f%3A")
    assert [path for path, _ in site.seen] == ["/start%2Fhere?sig=%2f%3A", *[signed] * 7]
    assert_holds_the_arrays(f"{site.url}/é 1%.fbm")


@pytest.mark.parametrize("nested", [False, True])
def test_configured_credentials_never_follow_a_redirect_to_another_server(
    site, other_site, monkeypatch, nested
):
    fbmodel.save(ARRAYS, site.folder / "m.fbm")
    site.route = lambda path: (302, {"Location": other_site.url + path})
    settings = {"headers": {"Authorization": "secret"}}
    monkeypatch.setitem(
        optional("fsspec").config.conf, "https", {"client_kwargs": settings} if nested else settings
    )
    assert_holds_the_arrays(f"{site.url}/m.fbm")
    assert [{sent for _, sent in server.seen} for server in (site, other_site)] == [{"secret"}, {None}]


def test_failures_are_clear(site):
    url = f"{site.url}/m.fbm"
    with pytest.raises(FileNotFoundError, match=url):
        fbmodel.load(url)
    (site.folder / "m.fbm").touch()
    with pytest.raises(UnsupportedFormatError, match="empty"):
        fbmodel.load(url)
    for site.faults in ([403], [503] * 6):
        with pytest.raises(SerializationError, match=f"{url}.*answered {site.faults[0]}"):
            fbmodel.load(url)
    with pytest.raises(SerializationError, match="read-only"):
        fbmodel.save(ARRAYS, url)
    with pytest.raises(SerializationError, match="no protocol 'nonesuch'"):
        fbmodel.load("nonesuch://m.fbm")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(SerializationError, match="cannot read it"):
            fbmodel.load(f"http://127.0.0.1:{deaf.getsockname()[1]}/m.fbm")


def test_a_file_url_is_a_local_path(tmp_path):
    fbmodel.save(ARRAYS, (tmp_path / "a b.fbm").as_uri())
    assert isinstance(fbmodel.load((tmp_path / "a b.fbm").as_uri()).tensors["a"].base, np.memmap)
