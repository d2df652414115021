import numpy as np
import pytest

import fbmodel
from tests.support import optional


@pytest.fixture(autouse=True)
def _same_random_numbers():
    optional("torch").manual_seed(0)


@pytest.fixture
def saved(tmp_path):
    """Save a model and load it again."""

    def round_trip(model, name="model.fbm", **options):
        fbmodel.save(model, tmp_path / name)
        return fbmodel.load(tmp_path / name, **options)

    return round_trip


@pytest.fixture
def assert_runs_as():
    """Run a method on torch tensors, and compare its outputs in order."""

    def check(loaded, inputs, *expected, method="forward"):
        run = loaded.graph_compile(method=method, threads=1)
        results = run.run({name: np.asarray(tensor) for name, tensor in inputs.items()})
        for result, wanted in zip(results.values(), expected, strict=True):
            np.testing.assert_allclose(result, wanted.detach().numpy(), rtol=1e-5, atol=1e-5, strict=True)

    return check
