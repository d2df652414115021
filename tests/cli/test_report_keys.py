"""The help of `inspect` and `diff` is the only place that lists the keys of their JSON."""

import re

from tests.support import ROOT

GOLDEN = ROOT / "tests/golden"


def unnamed(cli, command, *reports):
    words = re.findall(r"\w+", " ".join(cli.lines(command, "--help")).partition("Options:")[0])
    return {key for report in reports for key in report} - set(words)


def test_inspect(cli):
    report = cli.json("inspect", GOLDEN / "v1-overlay.fbm")
    graph = cli.json("inspect", GOLDEN / "v1-overlay.fbm", "--graph", "forward")
    parts = report["base"], report["kernel"], report["tensors"][0], report["plans"][0]
    assert unnamed(cli, "inspect", report, graph, *parts) == set()


def test_diff(cli):
    report = cli.json("diff", GOLDEN / "v1-overlay-base.fbm", GOLDEN / "v1-overlay.fbm", status=1)
    assert unnamed(cli, "diff", report, report["tensors"][0], report["metadata"][0]) == set()
