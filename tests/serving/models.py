"""Small models, and ways to harm them, for the tests of the cache and of serving."""

import os
from pathlib import Path

import numpy as np

import fbmodel

WIDTH = 64
X = {"x": np.ones((2, WIDTH), np.float32)}


def scaling(factor, width=WIDTH):
    """y = factor * x and z = -factor * y, through separate weights, so that a mix of versions shows."""
    g = fbmodel.GraphBuilder()
    x = g.input("x", "float32", ["batch", width])
    y = g.MatMul(x, g.parameter("first", factor * np.eye(width, dtype=np.float32)))
    z = g.MatMul(y, g.parameter("second", -factor * np.eye(width, dtype=np.float32)))
    g.output(z, "z", "float32", ["batch", width])
    g.output(y, "y", "float32", ["batch", width])
    return g.model()


def save_scaling(path, factor, width=WIDTH):
    """Returns the version."""
    return fbmodel.save(scaling(factor, width), path).content_hash


def factor_of(outputs):
    """The factor of the `scaling` model that gave these outputs for `X`."""
    factor = float(outputs["y"].flat[0])
    np.testing.assert_array_equal(outputs["y"], X["x"] * factor)
    np.testing.assert_array_equal(outputs["z"], X["x"] * -(factor**2))
    return factor


def flipped(content, position):
    damaged = bytearray(content)
    damaged[position] ^= 0x40
    return bytes(damaged)


def replace(path, content):
    staged = path.with_name(".staged")
    staged.write_bytes(content)
    os.replace(staged, path)


def cache_folder():
    return Path(os.environ["FBMODEL_CACHE_DIR"])


def cache_files():
    return sorted(cache_folder().iterdir())


def cache_is_mapped():
    """Whether this process runs a model from this test's cache."""
    return str(cache_folder()) in Path("/proc/self/maps").read_text()
