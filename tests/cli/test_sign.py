import os
from pathlib import Path

from click.testing import CliRunner

import fbmodel
from fbmodel.cli import main
from tests.support import optional
from tests.tuning import key_pair


def test_sign_then_verify_and_run_with_the_key(cli, network):
    optional("onnxruntime")
    key_pair(Path())
    for command in ("verify", "run"):
        assert "is not signed" in cli.error(command, network, "--key", "key.pub", status=5)
    assert cli.lines("sign", network, "--key", "key") == ["Wrote m.fbm.sig"]
    assert cli.json("sign", network, "--key", "key") == [{"path": "m.fbm", "signature": "m.fbm.sig"}]
    assert cli.lines("verify", network, "--key", "key.pub") == [
        "m.fbm: ok (signature, structure and checksums)"
    ]
    assert len(cli.json("run", network, "--key", "key.pub")["outputs"]) == 2
    assert "would destroy" in cli.error("run", network, "--key", "key.pub", "--save", "m.fbm.sig", status=5)
    cli("edit", network, "--set", "k=v")
    for command in ("verify", "run"):
        assert "was changed" in cli.error(command, network, "--key", "key.pub", status=5)


def test_a_damaged_file_is_not_signed(cli, damaged):
    key_pair(Path())
    assert "checksum" in cli.error("sign", damaged, "--key", "key", status=4)
    assert not Path("bad.fbm.sig").exists()


def test_the_password_is_asked_for(cli, network):
    key_pair(Path(), password="open")
    for typed, status in (("", 130), ("shut\n", 5), ("open\n", 0)):
        assert CliRunner().invoke(main, ["sign", network, "--key", "key"], input=typed).exit_code == status
    fbmodel.verify(network, key="key.pub")


def test_a_key_may_come_through_a_pipe(cli, network):
    for command, key in zip(("sign", "verify"), key_pair(Path()), strict=True):
        reading, writing = os.pipe()
        with open(reading, "rb"):
            with open(writing, "wb") as pipe:
                pipe.write(key.read_bytes())
            assert len(cli.lines(command, network, network, "--key", f"/dev/fd/{reading}")) == 2
