"""What a URL holds of credentials reaches its server, and nothing else."""

import contextlib
import io
import logging
import socket
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import fbmodel
from fbmodel.cli import main
from fbmodel.storage import OutputFile, open_input
from fbmodel.storage.remote import http_client
from fbmodel.storage.urls import without_credentials
from tests.support import optional
from tests.tuning import X, key_pair, save_pair, tuned

SECRET = "hunter2"
QUERY = f"?token={SECRET}query&name=é"


def signed(server, name):
    return f"{server.url.replace('://', f'://me:{SECRET}password@')}/{name}{QUERY}#{SECRET}fragment"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:secret@host/a@b/m.fbm?sig=x@y", "https://host/a@b/m.fbm"),
        ("https://token@host:8/m.fbm#key", "https://host:8/m.fbm"),
        ("https://me:p@ss@[::1]:8/m.fbm?bare", "https://[::1]:8/m.fbm"),
        ("s3://key:a/b+c@bucket/m.fbm", "s3://bucket/m.fbm"),
        ("az://box/m.fbm?sv=1&sig=x", "az://box/m.fbm"),
        ("zip://m.fbm::ftp://me:secret@host/a.zip", "zip://m.fbm::ftp://host/a.zip"),
        ("simplecache::https://me:secret@host/m.fbm?x", "simplecache::https://host/m.fbm"),
        *(
            (plain, plain)
            for plain in ("hf://gpt2@main/m.fbm", "s3://b/run#3/why?.fbm", "http://host:8/a@b", "a?b=c#d")
        ),
    ],
)
def test_only_credentials_are_left_out(url, shown):
    assert without_credentials(url) == shown


@pytest.fixture
def served(site, tmp_path, monkeypatch, caplog):
    """A signed overlay and its base. In the end, no log and no file may hold the secret."""
    optional("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FBMODEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(http_client, "_FIRST_DELAY", 0)
    caplog.set_level(logging.DEBUG, "fbmodel")
    _, overlay = save_pair(tmp_path)
    fbmodel.sign(overlay, key_pair(tmp_path)[0])
    np.savez("x.npz", **X)
    yield site
    assert SECRET not in "".join(record.getMessage() for record in caplog.get_records("call"))
    for path in tmp_path.rglob("*"):
        assert SECRET not in path.name
        assert not path.is_file() or SECRET.encode() not in path.read_bytes(), path


@contextlib.contextmanager
def failing(site, fault):
    """Yield what makes the URL of a name, on a server or by a scheme that has this fault."""
    echo = f"no {SECRET}query here"
    answers = {
        "missing": 404,
        "refused": (403, {"X-Error-Message": echo}),
        "busy": f"HTTP/1.0 503 {echo}\r\nRetry-After: 999\r\n\r\n".encode(),
        "not http": b"nonsense\r\n\r\n",
        "not a model": b"HTTP/1.0 200 OK\r\nContent-Length: 6\r\n\r\n<html>",
        "endless": (302, {"Location": f"/again?signature={SECRET}"}),
        "bad redirect": (302, {"Location": f"ftp://127.0.0.1/m?signature={SECRET}"}),
    }
    site.route = lambda path: answers.get(fault)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield {
            "deaf": lambda name: f"http://me:{SECRET}@127.0.0.1:{deaf.getsockname()[1]}/{name}{QUERY}",
            "malformed": lambda name: f"{site.url.replace('://', f'://me:{SECRET}/{SECRET}@')}/{name}",
            "chained": lambda name: f"simplecache::{signed(site, name)}",
            "in a zip": lambda name: f"zip://{name}::{signed(site, 'a.zip')}",
            "unknown scheme": lambda name: f"nonesuch://me:{SECRET}@host/{name}{QUERY}",
        }.get(fault, lambda name: signed(site, name))


FAULTS = ["missing", "refused", "busy", "not http", "not a model", "bad redirect", "deaf"]
FAULTS += [
    "malformed",
    "chained",
    "in a zip",
    "unknown scheme",
    pytest.param("endless", marks=pytest.mark.slow),
]

# "@" marks a name to be given as a URL.
WORKING = [
    "identify @tuned.fbm",
    "inspect @tuned.fbm",
    "inspect @tuned.fbm --graph",
    "view @tuned.fbm @base.fbm -o page.html",
    "verify @tuned.fbm --key key.pub",
    "diff @tuned.fbm tuned.fbm",
    "convert @tuned.fbm copy.onnx",
    "convert tuned.fbm copy.fbm --base=@base.fbm",
    "edit @tuned.fbm --set a=b -o copy.fbm",
    "extract @tuned.fbm assets",
    "run @tuned.fbm -i ids=@x.npz",
    "prepare @tuned.fbm",
]
REFUSED = [
    "@tuned.fbm",
    "inspect tuned.fbm @tuned.fbm",
    "sign @tuned.fbm --key key",
    "verify @base.fbm --key key.pub",
    "verify tuned.fbm --key @key.pub",
    "convert tuned.fbm @copy.fbm",
    "edit @tuned.fbm --set a=b",
    "edit tuned.fbm --set-asset a=@x.npz",
    "extract tuned.fbm @assets",
    "view tuned.fbm -o @page.html",
    "run tuned.fbm --save @y.npz",
    "run @tuned.fbm --text hello",
    "build @checkpoint @built.onnx",
    "serve @tuned.fbm",
    "serve tuned.fbm --api-key-file @keys",
]


def status_of(line, url):
    """Of the command without --json. Neither form may print the secret."""
    arguments = [
        before + (at and url(name)) for before, at, name in (word.partition("@") for word in line.split())
    ]
    for options in (["--json"], []):
        result = CliRunner().invoke(main, arguments + options, catch_exceptions=False)
        assert SECRET not in result.output, line
    return result.exit_code


def test_the_sweep_has_every_command():
    assert {line.split()[0] for line in WORKING + REFUSED} | {"cache"} >= set(main.list_commands(None))


@pytest.mark.parametrize("line", WORKING + REFUSED)
def test_no_command_prints_or_stores_them(served, line):
    assert (status_of(line, lambda name: signed(served, name)) == 0) == (line in WORKING)
    assert status_of("cache", None) == 0
    assert all(f"token={SECRET}query" in path and password for path, password in served.seen)


@pytest.mark.parametrize("fault", FAULTS)
def test_no_command_prints_them_as_it_fails(served, fault):
    with failing(served, fault) as url:
        for line in WORKING:
            assert status_of(line, url) or (fault == "not a model" and line.startswith("identify"))


def test_a_models_own_urls_are_shown_whole(served):
    link = f"{served.url}/m.fbm?page=2#terms"
    fbmodel.save({"w": np.ones(1)}, "m.fbm", metadata={"license": link})
    assert link in CliRunner().invoke(main, ["inspect", signed(served, "m.fbm"), "--json"]).output


def told(job):
    """All that a result shows, or an error and every one behind it, hidden or not."""
    try:
        result = job()
    except (fbmodel.FbmodelError, OSError) as error:
        chain, words = [error], "failed: "
        for link in chain:
            words += f"{link} {link!r} {vars(link)}"
            chain += filter(None, (link.__cause__, link.__context__))
        return words
    return repr(result) + getattr(result, "_repr_html_", str)()


def functions(url):
    model, base = url("tuned.fbm"), url("base.fbm")
    return [
        lambda: fbmodel.identify(model),
        lambda: fbmodel.load(model),
        lambda: fbmodel.load(model, key="key.pub"),
        lambda: fbmodel.load("tuned.fbm", base=base),
        lambda: fbmodel.load(model).prefetch(),
        lambda: fbmodel.GraphLoader.make(model).shared_tensor_id_map(),
        lambda: fbmodel.verify(model),
        lambda: fbmodel.compile(model),
        lambda: fbmodel.convert(model, "copy.fbm", base=base),
        lambda: fbmodel.diff(model, base),
        lambda: fbmodel.edit(model, metadata={"a": 1}, output="copy.fbm"),
        lambda: fbmodel.extract(model, "assets"),
        lambda: open_input(model),
    ]


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_no_function_shows_them(served, fault):
    with failing(served, fault) as url:
        words = [told(job) for job in functions(url)]
    assert SECRET not in "".join(words)
    failures = sum(text.startswith("failed: ") for text in words)
    assert failures >= len(words) - 2 if fault else not failures


def test_no_refusal_shows_them(served):
    url, stream = signed(served, "tuned.fbm"), io.BytesIO(b"no model")
    stream.name = url
    closed = fbmodel.load(url)
    closed.close()
    for job in [
        lambda: closed.tensors,
        lambda: fbmodel.load(url).__reduce__(),
        lambda: fbmodel.load(Path(url)),
        lambda: fbmodel.identify(Path(url)),
        lambda: fbmodel.load(stream),
        lambda: fbmodel.load("tuned.fbm", key=url),
        lambda: fbmodel.load(signed(served, "base.fbm"), key="key.pub"),
        lambda: fbmodel.save(tuned(), url),
        lambda: fbmodel.save(tuned(), Path(url)),
        lambda: fbmodel.sign(url, "key"),
        lambda: fbmodel.edit(url, metadata={"a": 1}),
        lambda: fbmodel.extract("tuned.fbm", url),
        lambda: fbmodel.serving.ModelStore(url),
        lambda: fbmodel.text.TextModel(url),
    ]:
        assert (words := told(job)).startswith("failed: ")
        assert SECRET not in words
    shown = OutputFile(url), fbmodel.GraphLoadConfig(base=url), fbmodel.GraphDumpConfig(base=url)
    assert SECRET not in repr(shown)


@pytest.mark.slow
def test_no_refusal_on_the_way_to_pytorch_shows_them(served):
    torch, url = optional("torch"), signed(served, "tuned.fbm")
    optional("transformers")
    for job in [
        lambda: fbmodel.torch.load_into(torch.nn.Linear(1, 1), url),
        lambda: fbmodel.transformers.from_pretrained(url),
        lambda: fbmodel.transformers.build(url),
    ]:
        assert (words := told(job)).startswith("failed: ")
        assert SECRET not in words


def test_a_later_read_that_fails_does_not_show_them(served):
    fbmodel.save({"w": np.ones(100_000)}, "m.fbm")
    tensors = fbmodel.load(signed(served, "m.fbm")).tensors
    fbmodel.save({"w": np.zeros(100_000)}, "m.fbm")
    words = [told(lambda: tensors["w"])]
    for fault in ("missing", "refused", "not http", "endless"):
        with failing(served, fault):
            words.append(told(lambda: tensors["w"]))
    assert all(text.startswith("failed: ") and SECRET not in text for text in words)


def test_files_that_differ_only_in_their_query_stay_apart_in_the_cache(served):
    served.tag = '"same"'
    for value in (1, 2):
        fbmodel.save({"w": np.full(100_000, value)}, "m.safetensors")
        (loaded := fbmodel.load(f"{served.url}/m.safetensors?id={value}")).prefetch()
        assert loaded.tensors["w"][-1] == value


def test_a_store_that_is_written_to_gets_them_and_no_message_does(served):
    """The memory's file system keeps the whole URL as a path, so a file is not found without its password."""
    folder = f"memory://me:{SECRET}@host/{id(served)}"
    words = []
    for line in [
        "convert tuned.fbm @a/model.safetensors.index.json --allow-loss --max-shard-size 1kB",
        "convert tuned.fbm @m.onnx --external-data",
        "convert base.fbm @base.fbm",
        "convert tuned.fbm @m.fbm --base @base.fbm",
        "edit @m.fbm --set a=b",
        "sign @m.fbm --key key",
        "verify @m.fbm --key key.pub",
        "verify @a @m.onnx",
    ]:
        assert status_of(line, lambda name: f"{folder}/{name}") == 0, line
    files = optional("fsspec").filesystem("memory")
    files.pipe(f"{folder}/a/config.json", b"{}")
    assert list(fbmodel.load(f"{folder}/a").assets) == ["config.json"]
    for job in [
        lambda: fbmodel.load(f"{folder}/a"),
        lambda: fbmodel.sign(f"{folder}/m.fbm", "key"),
        lambda: fbmodel.load(folder),
        lambda: fbmodel.identify(folder),
        lambda: fbmodel.convert(f"{folder}/a", f"{folder}/a/config.json"),
    ]:
        words.append(told(job))
    assert [text.startswith("failed: ") for text in words] == [False, False, True, True, True]
    assert SECRET not in "".join(words)
    assert all(SECRET in path and SECRET.encode() not in files.cat(path) for path in files.find(folder))
    files.rm(folder, recursive=True)
