"""Several methods over one set of weights."""

import numpy as np
import pytest

import fbmodel
from tests.models import saved
from tests.support import optional

torch = optional("torch")


class Coder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = torch.nn.Linear(32, 48), torch.nn.Linear(48, 32)
        self.offset = torch.full((32,), 0.5)

    def forward(self, x):
        return self.outer(self.encode(x)) + self.offset

    def encode(self, x):
        return self.inner(x).relu()

    def step(self, x, total):
        total = total + self(x) + self.offset
        return {"y": 2 * total, "new_total": total}


def test_each_method_runs_and_all_share_the_weights():
    module, x, rows = Coder(), torch.randn(2, 32), {0: "batch"}
    methods = {
        "encode": {"args": (x,), "dynamic_shapes": {"x": rows}},
        "step": {
            "kwargs": {"x": x, "total": -x},
            "dynamic_shapes": [rows, rows],
            "state": {"total": "new_total"},
        },
        "forward": {"args": x},
    }
    loaded = fbmodel.load(saved(fbmodel.torch.capture(module, methods=methods), prepare=True))
    assert list(loaded.module.methods) == list(methods)
    assert list(loaded.tensors) == [*module.state_dict(), "offset"]
    assert "forward" not in vars(module)
    other = torch.randn(5, 32)
    with torch.no_grad():
        np.testing.assert_allclose(
            loaded.graph_compile().run({"x": x.numpy()})["output"], module(x), atol=1e-5
        )
        encoded = loaded.graph_compile(method="encode").run({"x": other.numpy()})["output"]
        np.testing.assert_allclose(encoded, module.encode(other), atol=1e-5)
        sequence = loaded.graph_compile(method="step").start()
        answers = [sequence.run({"x": other.numpy()})["y"] for _ in range(3)]
        np.testing.assert_allclose(answers[-1], 6 * (module(other) + 0.5), atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": {"decode": {}}}, "has no method 'decode'"),
        ({"methods": {"inner": {}}}, "is a submodule"),
        ({"methods": {"encode": {"arguments": ()}}}, "must be a dict with some of the keys"),
        ({"methods": {}}, "either directly"),
        ({"args": (1,), "methods": {"encode": {}}}, "either directly"),
        (
            {"methods": {"encode": {"args": (torch.ones(32),), "state": {"x": "y"}}}},
            "must map one of its inputs",
        ),
    ],
)
def test_a_bad_request_is_refused(arguments, message):
    with pytest.raises(fbmodel.ValidationError, match=message):
        fbmodel.torch.capture(Coder(), **arguments)
