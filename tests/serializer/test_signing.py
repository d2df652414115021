"""Signatures, against the stock model-signing tool."""

import base64
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fbmodel
from fbmodel import SignatureError
from tests.models import plain
from tests.serving.models import cache_files, flipped, replace
from tests.support import optional, program
from tests.tuning import assert_answers, forged, key_pair, save_pair, tuned

model_signing = optional("model_signing")
USES = (fbmodel.load, fbmodel.verify)


@pytest.fixture
def keys(tmp_path):
    return key_pair(tmp_path)


@pytest.fixture
def signed(tmp_path, keys):
    """A base and an overlay."""
    files = save_pair(tmp_path)
    assert [fbmodel.sign(file, keys[0]) for file in files] == [f"{file}.sig" for file in files]
    return files


def assert_refused(file, key, message):
    for use in USES:
        with pytest.raises(SignatureError, match=message):
            use(file, key=key)


def stock(*arguments):
    command = [sys.executable, "-m", "model_signing", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True).returncode == 0


def stock_sign(file, private, hashing=None):
    config = model_signing.signing.Config().use_elliptic_key_signer(private_key=private)
    config.set_hashing_config(hashing or model_signing.hashing.Config()).sign(file, f"{file}.sig")


@pytest.mark.heavy
def test_the_stock_command_accepts_our_signatures_and_we_accept_its(tmp_path, signed):
    base, overlay = signed
    private, public = tmp_path / "private.pem", tmp_path / "public.pem"
    for arguments in (
        ["ecparam", "-name", "prime256v1", "-genkey", "-out", private],
        ["ec", "-in", private, "-pubout", "-out", public],
    ):
        subprocess.run([program("openssl"), *arguments], check=True, capture_output=True)
    for file in signed:
        fbmodel.sign(file, private)
        assert stock("verify", "key", "--signature", f"{file}.sig", "--public_key", public, file)
    assert not stock("verify", "key", "--signature", f"{base}.sig", "--public_key", public, overlay)
    assert stock("sign", "key", "--signature", f"{base}.sig", "--private_key", private, base)
    assert plain(fbmodel.load(base, key=public).model) == plain(tuned())


@pytest.mark.parametrize("curve", ["SECP256R1", "SECP384R1", "SECP521R1"])
@pytest.mark.parametrize(("algorithm", "shard"), [("sha256", 30_000), ("blake2", None), ("blake3", None)])
def test_we_accept_every_way_in_which_the_library_hashes_a_file(tmp_path, signed, curve, algorithm, shard):
    (private, public), base, hashing = (
        key_pair(tmp_path, curve=curve),
        signed[0],
        model_signing.hashing.Config(),
    )
    if shard:
        hashing.use_shard_serialization(hashing_algorithm=algorithm, shard_size=shard)
    else:
        hashing.use_file_serialization(hashing_algorithm=algorithm)
    stock_sign(base, private, hashing)
    fbmodel.verify(base, key=public)
    sound = base.read_bytes()
    for changed in (flipped(sound, 70_000), sound + b"\0", sound[:60_000], b""):
        replace(base, changed)
        assert_refused(base, public, "was changed")


def test_a_file_that_is_unsigned_changed_or_signed_by_another_is_refused(tmp_path, signed, keys):
    for file in reversed(signed):
        assert_refused(file, key_pair(tmp_path, "other")[1], "another key")
        fbmodel.edit(file, metadata={"k": 1})
        assert_refused(file, keys[1], rf"{file.name}: is not the file that .*\.sig is for")
        (tmp_path / f"{file.name}.sig").unlink()
        assert_refused(file, keys[1], rf"is not signed, as there is no .*{file.name}\.sig")


def test_a_signature_that_was_tampered_with_is_refused(tmp_path, signed, keys):
    path = tmp_path / "tuned.fbm.sig"
    bundle = json.loads(path.read_text())
    statement = json.loads(base64.b64decode(bundle["dsseEnvelope"]["payload"]))
    statement["predicate"]["fbmodel_borrowed_sha256"][0] = "0" * 64
    bundle["dsseEnvelope"]["payload"] = base64.b64encode(json.dumps(statement).encode()).decode()
    unsigned = bundle | {"dsseEnvelope": bundle["dsseEnvelope"] | {"signatures": []}}
    for content, message in (
        (json.dumps(bundle), "was changed, or was not made with"),
        *(
            (text, "not a model-signing bundle")
            for text in (json.dumps(unsigned), "", "[]", "{}", "[" * 99_999)
        ),
        (" " * 3_000_000, "too large"),
    ):
        path.write_text(content)
        assert_refused(signed[1], keys[1], message)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_signature_and_a_key_saved_by_an_editor_still_work(tmp_path, signed, keys, encoding):
    path = tmp_path / "tuned.fbm.sig"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    keys[1].write_text(keys[1].read_text(), "utf-8-sig", newline="\r\n")
    fbmodel.verify(signed[1], key=keys[1])


def test_an_overlays_signature_vouches_for_what_it_borrows(tmp_path, signed, keys):
    base, overlay = signed
    (tmp_path / "base.fbm.sig").unlink()
    fbmodel.edit(base, metadata={"k": 1})
    assert plain(fbmodel.load(overlay, key=keys[1]).model) == plain(tuned(1))
    sound, moved = base.read_bytes(), tmp_path / "moved.fbm"
    replace(base, forged(base, "body"))
    fbmodel.load(overlay)  # The checksums that the two files claim still agree.
    assert_refused(overlay, keys[1], r"base\.fbm: what .* borrows as tensor 'body' is not what was signed")
    with pytest.raises(fbmodel.ChecksumError, match="'body'"):
        fbmodel.sign(overlay, keys[0])
    base.rename(moved)
    with pytest.raises(SignatureError, match="'body' is not what was signed"):
        fbmodel.load(overlay, base=moved, key=keys[1])
    base.write_bytes(sound)
    stock_sign(overlay, keys[0])
    assert_refused(overlay, keys[1], "does not vouch for what it borrows")


@pytest.mark.parametrize("mode", ["mmap", "cow", "read"])
@pytest.mark.parametrize("is_moved", [False, True])
def test_the_bytes_that_were_checked_are_those_that_are_used(signed, keys, mode, is_moved):
    loaded = fbmodel.load(signed[1], key=keys[1], mode=mode, base=signed[0] if is_moved else None)
    for path in signed:
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert plain(loaded.model) == plain(tuned(1))
    assert loaded.tensors["body"].flags.writeable == (mode == "cow")


def test_signed_overlays_share_one_copy_of_their_base(signed, keys):
    base, first, second = (fbmodel.load(path, key=keys[1]) for path in (*signed, signed[1]))
    assert np.shares_memory(first.tensors["body"], second.tensors["body"])
    assert np.shares_memory(first.tensors["body"], base.tensors["body"])


@pytest.mark.parametrize("prepare", [False, True])
def test_a_signed_model_runs_and_never_from_the_cache(tmp_path, keys, prepare, monkeypatch):
    optional("onnxruntime")
    _, overlay = save_pair(tmp_path, prepare=prepare)
    fbmodel.sign(overlay, keys[0])
    fbmodel.load(overlay).graph_compile_ahead()
    assert len(cache_files()) == (not prepare)
    monkeypatch.setattr("fbmodel.runtime.caching.open_entry", None)
    loaded = fbmodel.load(overlay, key=keys[1])
    assert loaded.graph_compile_ahead() == prepare
    assert_answers(loaded.graph_compile(), 1)


def test_torch_gets_the_bytes_that_were_checked(signed, keys):
    optional("torch")
    loaded = fbmodel.load(signed[0], key=keys[1])
    replace(signed[0], forged(signed[0], "body"))
    np.testing.assert_array_equal(fbmodel.torch.state_dict(loaded)["body"], tuned().tensors["body"])


def test_a_pickled_model_is_checked_again(signed, keys):
    pickled = pickle.dumps(fbmodel.load(signed[1], key=keys[1]))
    assert plain(pickle.loads(pickled).model) == plain(tuned(1))
    replace(signed[0], forged(signed[0], "body"))
    with pytest.raises(SignatureError):
        pickle.loads(pickled)


def test_a_link_or_a_renamed_pair_keeps_its_signature(tmp_path, signed, keys):
    (tmp_path / "current.fbm").symlink_to(signed[1])
    for suffix in ("", ".sig"):
        shutil.copy(f"{signed[0]}{suffix}", tmp_path / f"renamed{suffix}")
    for name in ("current.fbm", "renamed"):
        assert len(fbmodel.load(tmp_path / name, key=keys[1]).tensors) == 4


def test_one_file_of_any_format_can_be_signed_and_a_model_in_several_cannot(tmp_path, keys):
    fbmodel.save({"w": np.arange(3)}, weights := tmp_path / "m.safetensors")
    fbmodel.sign(weights, keys[0])
    assert fbmodel.load(weights, key=keys[1]).tensors["w"].tolist() == [0, 1, 2]
    assert_refused(weights.read_bytes(), keys[1], "give a path or a URL")
    assert_refused(tmp_path, keys[1], "in several")
    (index := tmp_path / "m.index.json").write_text('{"weight_map": {"w": "m.safetensors"}}')
    stock_sign(index, keys[0])
    assert_refused(index, keys[1], "in several")
    with pytest.raises(SignatureError, match="in several"):
        fbmodel.sign(index, keys[0])


def test_a_key_that_cannot_be_used_is_named(tmp_path, signed, keys):
    locked, public = key_pair(tmp_path, "locked", password="sésame")
    for key, password, message in (
        (keys[1], None, "not a private key"),
        (signed[0], None, "not a private key"),
        (key_pair(tmp_path, "odd", "SECP256K1")[0], None, "P-256"),
        (keys[0].read_text(), None, "^a key is given by the path"),
        (locked, None, "password"),
        (locked, "wrong", "password"),
    ):
        with pytest.raises(SignatureError, match=message):
            fbmodel.sign(signed[0], key, password=password)
    fbmodel.verify(signed[0], key=keys[1])
    assert_refused(signed[0], keys[0], "not a public key")
    fbmodel.sign(signed[0], locked, password="sésame".encode())
    fbmodel.verify(signed[0], key=public)
    for use in USES:
        with pytest.raises(OSError, match="absent"):
            use(signed[0], key=tmp_path / "absent")
        with pytest.raises(FileNotFoundError):
            use(signed[0], key="")  # An unset variable must not turn the check off.
