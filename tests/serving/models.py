"""Small models, and ways to harm them, for the tests of the cache and of serving."""

import os
from pathlib import Path

import numpy as np

import fbmodel
from fbmodel.storage import system
from tests.support import ROOT, WINDOWS, optional

BUILT = {name: ROOT / f"tests/golden/v1-built-{name}.fbm" for name in ("chat", "embedder", "ranker")}
ENDLESS = 2**60
WIDTH = 64
X = {"x": np.ones((2, WIDTH), np.float32)}


def scaling(factor, width=WIDTH, *, convolved=False):
    """y = factor * x and z = -factor * y, through separate weights, so that a mix of versions shows.

    Only if it is `convolved` does a plan need the weights in another order, which the cache may then hold.
    """

    def scaled(x, name, by):
        weight = by * np.eye(width, dtype=np.float32)
        if not convolved:
            return g.MatMul(x, g.parameter(name, weight))
        return g.Flatten(g.Conv(g.Unsqueeze(x, np.array([2, 3])), g.parameter(name, weight[..., None, None])))

    g = fbmodel.GraphBuilder()
    y = scaled(g.input("x", "float32", ["batch", width]), "first", factor)
    g.output(scaled(y, "second", -factor), "z", "float32", ["batch", width])
    g.output(y, "y", "float32", ["batch", width])
    return g.model()


def save_scaling(path, factor, width=WIDTH, *, convolved=False, **options):
    """Returns the version."""
    return fbmodel.save(scaling(factor, width, convolved=convolved), path, **options).content_hash


def save_onnx_text(path, text):
    onnx = optional("onnx")
    proto = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>' + text)
    fbmodel.save(fbmodel.load(proto.SerializeToString()).model, path)


def save_looping(path):
    """Gives `n` back after max(n) turns of a Loop. A negative `n` below -1 is an error inside the engine."""
    text = """looping (int64[batch] n) => (int64[batch] y) <int64[1] zero = {0}> {
        turns = ReduceMax <keepdims = 0> (n)
        place = Min(n, zero)
        nothing = Gather(zero, place)
        start = Add(n, nothing)
        y = Loop(turns, "", start) <body = turn (int64 i, bool on, int64[k] a) => (bool still, int64[k] b) {
            still = Identity(on)
            negative = Neg(a)
            b = Neg(negative)
        }>
    }"""
    save_onnx_text(path, text)


def turns(*counts):
    return {"n": np.array(counts, np.int64)}


def save_two_methods(path, factor):
    """`forward` scales by `factor`, and `twice` by double that."""
    g = fbmodel.GraphBuilder()
    g.output(g.Mul(g.input("x", "float32"), g.constant(np.float32(2 * factor))), "y")
    model = scaling(factor)
    model.module.add_method("twice", g.graph())
    fbmodel.save(model, path)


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


def overwrite(path, old, new):
    """Change an array's bytes in the file itself, which only those who read its pages will see."""
    with open(path, "r+b") as file:
        file.seek(file.read().index(old.tobytes()))
        file.write(new.tobytes())


def cache_folder():
    return Path(os.environ["FBMODEL_CACHE_DIR"])


def cache_files():
    """The entries, without the record of passed checks."""
    return sorted(path for path in cache_folder().iterdir() if path.name != "checked")


def cache_is_mapped():
    """Whether this process runs a model from this test's cache."""
    if WINDOWS:
        return any(system.is_held(str(path)) for path in cache_files())
    return str(cache_folder()) in Path("/proc/self/maps").read_text()
