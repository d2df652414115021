import os
from pathlib import Path

import fbmodel


def test_files_and_folders(cli, network):
    os.makedirs("models/deep")
    os.makedirs("models/.git")
    for name in ("models/deep/blob", "models/.git/object"):
        fbmodel.save({}, name)
    Path("models/README").write_text("hello")
    os.mkfifo("models/pipe")
    everything = ["m.fbm fbmodel v1", "models/README unknown", "models/deep/blob fbmodel v1"]
    assert cli.lines("identify", network, "models") == everything
    assert cli.json("identify", "models", "--known") == [
        {"path": "models/deep/blob", "kind": "fbmodel", "format": "fbmodel", "version": "1", "problem": None}
    ]


def test_a_problem_sets_the_exit_code(cli, network):
    os.truncate(network, 100)
    assert "truncated, 100 of" in cli("identify", network, status=1).stdout


def test_it_goes_on_after_a_missing_file(cli, network):
    result = cli("identify", "absent", network, status=3)
    assert "absent: No such file" in result.stderr
    assert "fbmodel" in result.stdout
