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
