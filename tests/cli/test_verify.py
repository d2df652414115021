import numpy as np


def test_each_model_is_reported(cli, network, damaged):
    result = cli("verify", damaged, network, status=4)
    assert result.stdout == "m.fbm: ok (structure and checksums)\n"
    assert "'w'" in result.stderr
    bad, good = cli.json("verify", damaged, network, status=4)
    assert (bad["ok"], "'w'" in bad["error"]) == (False, True)
    assert good == {"path": "m.fbm", "ok": True, "checksums": True, "error": None}


def test_it_does_not_claim_checksums_that_a_format_lacks(cli):
    np.save("w.npy", np.ones(3))
    assert cli.lines("verify", "w.npy") == ["w.npy: ok (structure only)"]
