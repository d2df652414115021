"""What all commands share: start-up, errors, exit codes and safe printing."""

import os
import re
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from fbmodel.cli import main
from fbmodel.cli.failures import ExitCode
from fbmodel.wording import amount, size
from tests.support import ROOT

HOSTILE = "[red]a[/red]\x1b]0;title\x07\x9b2J\u202e\nb:smile:"
SPELLED_OUT = r"[red]a[/red]\x1b]0;title\x07\x9b2J\u202e\nb:smile:"
COMMAND = [sys.executable, "-m", "fbmodel"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm"}


def test_version_and_help_import_no_command(python):
    script = """
        import sys
        from fbmodel.cli import main
        main(["--version"], standalone_mode=False)
        main(["--help"], standalone_mode=False)
        print({"rich", "onnx", "fbmodel.cli.serve", "fbmodel.cli.inspect"} & set(sys.modules))
    """
    lines = python(script).splitlines()
    assert (lines[0], lines[-1]) == (f"fbmodel {fbmodel.__version__}", "set()")


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_command_has_help_and_is_documented(cli, name):
    assert f"Usage: fbmodel {name}" in cli(name, "--help").stdout
    assert f"`{name}`" in (ROOT / "docs/cli.md").read_text()


def test_every_exit_code_is_documented():
    documented = re.findall(r"^\| (\d+) \|", (ROOT / "docs/cli.md").read_text(), re.MULTILINE)
    assert list(map(int, documented)) == [0, *ExitCode]


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["inspct"], 2, "did you mean 'inspect'"),
        (["--nonsense"], 2, "--nonsense"),
        (["inspect"], 2, "MODEL"),
        (["inspect", "absent.fbm"], 3, "absent.fbm: No such file"),
        (["convert", "m.fbm", "m.fbm/m.fbm"], 3, "m.fbm/m.fbm: No"),
        (["inspect", "cut.fbm"], 4, "truncated"),
        (["inspect", "notes.txt"], 5, "notes.txt"),
    ],
)
def test_errors_are_short_and_have_a_code(cli, network, args, status, words):
    Path("cut.fbm").write_bytes(Path(network).read_bytes()[:-1])
    Path("notes.txt").write_text("hello")
    assert words in cli.error(*args, status=status)


def test_a_missing_extra_is_named(network):
    script = "import sys; sys.modules['onnx'] = None; from fbmodel.cli import main; main()"
    args = [sys.executable, "-c", script, "convert", network, "m.onnx"]
    done = subprocess.run(args, capture_output=True, text=True, env=ENVIRONMENT)
    assert (done.returncode, "[onnx]" in done.stderr) == (7, True)


@pytest.fixture
def hostile(cli):
    g = fbmodel.GraphBuilder(fbmodel.Module(HOSTILE))
    g.output(g.op(HOSTILE, g.input(HOSTILE, "float32", [HOSTILE]), g.parameter(f"{HOSTILE}.w", np.ones(1))))
    fbmodel.save(g.model(), HOSTILE.replace("/", ""), metadata={HOSTILE: HOSTILE}, assets={HOSTILE: b""})
    os.symlink(HOSTILE.replace("/", ""), "m.fbm")
    fbmodel.save({}, "other.fbm")


@pytest.mark.usefixtures("hostile")
@pytest.mark.parametrize(
    ("args", "status"),
    [
        (["inspect", "m.fbm"], 0),
        (["inspect", "m.fbm", "--graph"], 0),
        (["diff", "m.fbm", "other.fbm"], 1),
        (["extract", "m.fbm", "out"], 5),
        (["edit", "m.fbm", "--remove", HOSTILE], 0),
        (["identify", "."], 0),
        (["verify", HOSTILE], 3),
    ],
)
def test_names_are_printed_as_text(cli, args, status):
    for flags in ([], ["--json"])[: 1 if args[0] in ("extract", "edit") else 2]:
        printed = cli(*args, *flags, status=status).output
        assert printed.replace("\n", "").isprintable()
        assert flags or SPELLED_OUT[12:27] in printed
    assert args[0] == "identify" or "[red]a[/red]" in printed


def test_a_terminal_that_is_not_unicode(cli):
    fbmodel.save({"é.层.a": np.ones(1), "b.c": np.ones(1)}, "m.fbm")
    environment = ENVIRONMENT | {"PYTHONIOENCODING": "ascii"}
    printed = subprocess.check_output([*COMMAND, "inspect", "m.fbm"], env=environment, text=True)
    assert r"|- \xe9.\u5c42" in printed


def test_a_closed_pipe_ends_it_quietly(cli):
    fbmodel.save({f"tensor{n}": np.ones(1) for n in range(9000)}, "m.fbm")
    args = [*COMMAND, "inspect", "m.fbm", "--all"]
    with subprocess.Popen(args, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=ENVIRONMENT) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_progress_shows_on_a_terminal_only(cli):
    fbmodel.save({"w": np.ones(3_000_000, np.uint8)}, "m.fbm")
    assert cli("convert", "m.fbm", "copy.fbm").stderr == ""
    screen, terminal = os.openpty()
    subprocess.run([*COMMAND, "convert", "m.fbm", "copy.fbm"], stderr=terminal, env=ENVIRONMENT, check=True)
    drawn = os.read(screen, 1 << 16)
    while b"3.0/3.0 MB" not in drawn and select.select([screen], [], [], 1)[0]:
        drawn += os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert b"Writing copy.fbm" in drawn
    assert b"3.0/3.0 MB" in drawn


def test_sizes_round_into_the_next_unit():
    assert [size(n) for n in (0, 999, 1000, 999_990)] == ["0 B", "999 B", "1.0 kB", "1.0 MB"]
    assert [amount(n) for n in (12, 22_713_216)] == ["12", "22.7 M"]


def test_a_targets_folder_is_made_unless_the_command_fails(cli, tmp_path):
    fbmodel.save({"w": np.ones(1)}, tmp_path / "w.fbm")
    cli("convert", "w.fbm", "out/deep/w.safetensors")
    cli("edit", "w.fbm", "--set", "a=b", "-o", "edited/w.fbm")
    cli.error("convert", "absent.fbm", "never/made/w.fbm", status=3)
    assert [list(fbmodel.load(tmp_path / name).tensors) for name in ("out/deep", "edited")] == [["w"]] * 2
    assert not (tmp_path / "never").exists()
