"""A stand-in for the hub, which redirects to a second server as the real one does to its store."""

import json

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import SerializationError
from tests.support import hub_folder, optional

OLD, NEW = "0" * 40, "1" * 40
NAMES = [f"w{number}" for number in range(40)]


@pytest.fixture
def hub(site, other_site, monkeypatch):
    optional("huggingface_hub")

    def push(commit, value):
        folder, api = site.folder / f"store/{commit}", site.folder / "api/models/org/net"
        arrays = dict.fromkeys(NAMES, np.full(10_000, value, "f4"))
        folder.mkdir(parents=True, exist_ok=True)
        fbmodel.save(arrays, folder / "model.safetensors.index.json", max_shard_size=800_000)
        (folder / "config.json").write_text(f"[{value}]")
        files = [
            {"type": "file", "oid": "0", "path": p.name, "size": p.stat().st_size} for p in folder.iterdir()
        ]
        facts = {"id": "org/net", "sha": commit}
        for name, content in {f"tree/{commit}": files, f"revision/{commit}": facts, "index": facts}.items():
            (api / name).parent.mkdir(parents=True, exist_ok=True)
            (api / name).write_text(json.dumps(content))

    def redirect(path):
        if name := path.partition("/org/net/resolve/")[2]:
            return 302, {"Location": f"{other_site.url}/store/{name}?until={other_site.valid}"}
        return None

    site.push, site.route, other_site.valid, other_site.tag = push, redirect, 1, None
    other_site.route = lambda path: None if path.endswith(f"until={other_site.valid}") else 403
    push(OLD, 1)
    monkeypatch.setitem(optional("fsspec").config.conf, "hf", {"endpoint": site.url, "token": "secret"})
    return site


def values(loaded):
    return {float(tensor[0]) for tensor in loaded.tensors.values()}


def test_a_file_is_resolved_once_and_again_when_its_address_expires(hub, other_site):
    loaded = fbmodel.load("hf://org/net")
    assert (values(loaded), dict(loaded.assets)) == ({1}, {"config.json": b"[1]"})
    asked = [path for path, _ in hub.seen]
    assert sum("/resolve/" in path for path in asked) == 4
    assert len(asked) <= 12
    other_site.valid = 2
    assert values(loaded) == {1}
    assert len(hub.seen) == len(asked) + 2
    with pytest.raises(FileNotFoundError):
        fbmodel.load("hf://org/net/absent.fbm")


@pytest.mark.parametrize("url", ["hf://org/net", "hf://org/net/model.safetensors.index.json"])
def test_a_push_while_the_shards_are_opened_changes_nothing(hub, url):
    redirect = hub.route
    hub.route = lambda path: ("-00001-" in path and hub.push(NEW, 2)) or redirect(path)
    assert values(loaded := fbmodel.load(url)) == {1}
    assert set(loaded.assets.values()) <= {b"[1]"}
    assert values(fbmodel.load(url)) == {2}


def test_the_token_wins_over_netrc_and_goes_to_the_hub_alone(hub, other_site, monkeypatch):
    (hub.folder / "netrc").write_text("machine 127.0.0.1 login someone password other\n")
    monkeypatch.setenv("NETRC", str(hub.folder / "netrc"))
    assert values(fbmodel.load("hf://org/net")) == {1}
    assert {sent for path, sent in hub.seen if "/resolve/" in path} == {"Bearer secret"}
    assert "Bearer secret" not in {sent for _, sent in other_site.seen}


def test_no_header_follows_the_hub_to_another_server(hub, other_site, monkeypatch):
    monkeypatch.setitem(optional("fsspec").config.conf, "https", {"headers": {"X-Api-Key": "secret"}})
    files, expiry = hub.route, other_site.route
    hub.route = lambda path: files(path) or (307, {"Location": other_site.url + path})
    other_site.route = lambda path: None if path.startswith("/api/") else expiry(path)
    assert values(fbmodel.load("hf://org/net")) == {1}
    assert {path.split("/")[1] for path, _ in other_site.seen} == {"api", "store"}
    assert "secret" not in "".join(map(str, other_site.headers))


def test_a_gated_repository_gets_the_hubs_own_words(hub):
    refusal = 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access is restricted. Ask for it there."}
    for part in ("/resolve/", "/api/"):
        hub.route = lambda path, part=part: refusal if part in path else None
        with pytest.raises(SerializationError, match="Access is restricted"):
            fbmodel.load("hf://org/net/model.safetensors.index.json")


def test_offline_the_hubs_cache_is_read(python, monkeypatch):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    hub_folder(repo, "model.safetensors", "config.json")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = """
        import sys, fbmodel
        print(len(fbmodel.load(f"{sys.argv[1]}/model.safetensors").tensors), end=" ")
        print("config.json" in fbmodel.load(sys.argv[1]).assets, end=" ")
        print(fbmodel.storage.open_input(url := f"{sys.argv[1]}/config.json").name == url, end=" ")
        for absent in (f"{sys.argv[1]}/absent.fbm", "hf://org/absent"):
            try:
                fbmodel.load(absent)
            except fbmodel.SerializationError as error:
                print("HF_HUB_OFFLINE" in str(error), end=" ")
    """
    assert python(script, f"hf://{repo}") == "104 True True True True"
