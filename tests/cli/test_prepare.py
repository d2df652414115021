"""`fbmodel prepare` and `fbmodel cache`, and what `fbmodel serve` refuses before it starts."""

import os
import shutil
from pathlib import Path

import pytest

import fbmodel
from tests.runtime.plans import needs_lanes
from tests.serving.models import X, cache_files, cache_folder, cache_is_mapped, factor_of, save_scaling
from tests.serving.tasks import GOLDEN


@pytest.fixture
def models(cli):
    os.mkdir("models")
    for factor, name in enumerate("ab", start=1):
        save_scaling(f"models/{name}.fbm", factor, convolved=True)


@needs_lanes
def test_prepare_fills_the_cache_once(cli, models):
    assert cli.lines("prepare", "models/b.fbm")[0].startswith("models/b.fbm: prepared in ")
    reports = cli.json("prepare", "models")
    assert [(Path(r["path"]).as_posix(), r["status"]) for r in reports] == [
        ("models/a.fbm", "prepared"),
        ("models/b.fbm", "up to date"),
    ]
    assert {r["entry"]: r["bytes"] for r in reports} == {str(f): f.stat().st_size for f in cache_files()}
    run = fbmodel.load("models/b.fbm").graph_compile()
    assert (factor_of(run.run(X)), cache_is_mapped()) == (2, True)


def test_prepare_saves_no_matrix_and_no_plan_that_the_file_has(cli):
    save_scaling("plain.fbm", 2)
    save_scaling("ready.fbm", 2, prepare=True)
    assert cli.lines("prepare", "ready.fbm") == ["ready.fbm: has a plan that fits, and needs no cache"]
    [report] = cli.json("prepare", "plain.fbm")
    assert (cache_files(), report["bytes"] < os.path.getsize("plain.fbm") / 10) == (
        [Path(report["entry"])],
        True,
    )


def test_prepare_takes_both_methods_of_an_encoder_and_decoder(cli):
    shutil.copy(GOLDEN["speech"], "whisper.fbm")
    assert cli.lines("prepare", "whisper.fbm")[0].startswith("whisper.fbm, encode: prepared in ")
    reports = cli.json("prepare", "whisper.fbm")
    assert [(r["method"], r["status"]) for r in reports] == [
        ("encode", "up to date"),
        ("decode", "up to date"),
    ]
    assert sorted(Path(report["entry"]) for report in reports) == cache_files()
    assert [r["method"] for r in cli.json("prepare", "whisper.fbm", "--output", "logits")] == ["decode"]
    assert "forward" in cli.json("prepare", "whisper.fbm", "--method", "forward", status=5)[0]["error"]


def test_prepare_goes_on_past_a_failure(cli, models, damaged):
    reports = cli.json("prepare", damaged, "missing.fbm", "models/a.fbm", status=4)
    assert [report["status"] for report in reports] == ["failed", "failed", "prepared"]
    assert "checksum" in reports[0]["error"]


@needs_lanes
def test_prepare_fails_if_the_cache_cannot_hold_the_models(cli, models, monkeypatch):
    monkeypatch.setenv("FBMODEL_CACHE_LIMIT", "1kB")
    assert "models/a.fbm: it needs" in cli.error("prepare", "models/a.fbm", status=5)
    monkeypatch.setenv("FBMODEL_CACHE_LIMIT", "50kB")
    assert "do not all fit" in cli.error("prepare", "models", status=5)


def test_cache_lists_and_clears(cli, models):
    assert cli.lines("cache") == [f"{cache_folder()}: 0 files, 0 B of 34.4 GB"]
    [broken] = cli.json("prepare", "models/a.fbm")
    Path(broken["entry"]).write_bytes(b"")
    [sound] = cli.json("prepare", "models/b.fbm", "--output", "y")
    running = fbmodel.load("models/b.fbm").graph_compile(["y"])
    listed = {entry["path"]: entry for entry in cli.json("cache")["entries"]}
    assert listed[broken["entry"]]["source"] is None
    expected = {"kind": "prepared", "source": os.path.abspath("models/b.fbm"), "outputs": ["y"]}
    assert expected.items() <= listed[sound["entry"]].items()
    text = cli("cache").stdout
    assert "damaged" in text
    assert "b.fbm  forward -> y" in text
    assert cli.json("cache", "--clear") == {
        "folder": str(cache_folder()),
        "removed": 2,
        "bytes": sound["bytes"],
    }
    assert cache_files() == []
    assert running.run(X)["y"][0, 0] == 2


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        (["missing"], 3, "missing: No such file"),
        (["models", "--timeout", "nan"], 2, "seconds above 0"),
        (["models", "--memory-budget", "plenty"], 2, "'plenty' is not a size"),
        (["models", "--max-request-size", "0"], 2, "at least one byte"),
    ],
)
def test_serve_refuses_bad_arguments(cli, models, args, status, cause):
    assert cause in cli.error("serve", *args, status=status)
