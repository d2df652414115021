import os
from pathlib import Path

import pytest

import fbmodel
from fbmodel.editing.extract import extract_assets

ASSETS = {"config.json": b"{}", "sub/vocab.txt": b"words"}


def files(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


@pytest.fixture
def packed(cli):
    fbmodel.save({}, "m.fbm", assets=ASSETS)
    return "m.fbm"


def test_all_or_some(cli, packed):
    assert cli.lines("extract", packed, "all") == [
        f"{Path('all/config.json')} 2 B",
        f"{Path('all/sub/vocab.txt')} 5 B",
    ]
    assert files("all") == ASSETS
    assert cli.json("extract", packed, "one", "config.json") == [
        {"name": "config.json", "path": str(Path("one/config.json")), "bytes": 2}
    ]
    assert files("one") == {"config.json": b"{}"}
    assert "'config.json'" in cli.error("extract", packed, "one", "confg.json", status=5)


def test_replacing_needs_force(cli, packed):
    os.makedirs("out/sub")
    Path("out/sub/vocab.txt").write_bytes(b"mine")
    os.link("out/sub/vocab.txt", "elsewhere")
    assert "--force" in cli.error("extract", packed, "out", status=5)
    assert files("out") == {"sub/vocab.txt": b"mine"}
    cli("extract", packed, "out", "--force")
    assert files("out") == ASSETS
    assert Path("elsewhere").read_bytes() == b"mine"


@pytest.mark.parametrize(
    "name", ["../x", "a/../../x", "{tmp}/x", "..\\x", "C:x", "", ".", "a/", "a\0", "good/x"]
)
def test_a_bad_name_stops_everything(tmp_path, name):
    assets = {"good": b"", name.format(tmp=tmp_path): b"x"}
    with pytest.raises(fbmodel.ValidationError):
        extract_assets(assets, str(tmp_path / "out"), assets, replace=True)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["\x1b[2Ja", "a\nb", "sub\r/a", "\x9b2J", "a\x7f", "a\u202etxt.sh"])
def test_a_name_with_a_control_character_makes_no_file(cli, name):
    fbmodel.save({}, "m.fbm", assets={"good": b"", name: b""})
    for command in ("extract", "convert"):
        assert "control character" in cli.error(command, "m.fbm", "out/", status=5)
    assert os.listdir() == ["m.fbm"]


@pytest.mark.parametrize(
    ("link", "target"), [("out/sub", "../outside"), ("out/config.json", "../outside/new")]
)
def test_links_in_the_folder_are_not_followed(cli, packed, link, target):
    os.mkdir("out")
    os.mkdir("outside")
    os.symlink(target, link)
    assert "symbolic link" in cli.error("extract", packed, "out", "--force", status=5)
    assert os.listdir("outside") == []


def test_a_damaged_asset_is_not_written(cli, packed):
    Path(packed).write_bytes(Path(packed).read_bytes().replace(b"words", b"wards"))
    cli.error("extract", packed, "out", status=4)
    assert not os.path.exists("out")
