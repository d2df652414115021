"""A small base model, its fine-tunes, and keys to sign them with."""

import numpy as np

import fbmodel
from tests.hostile import Crafted
from tests.support import optional

WIDTH = 96
X = {"ids": np.array([3, 0, 17])}


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape or (WIDTH, WIDTH), np.float32)


def tuned(seed=0, prefix=""):
    """Only `head` depends on the seed."""
    g = fbmodel.GraphBuilder()
    x = g.Gather(g.parameter(prefix + "table", random(100, 40, WIDTH)), g.input("ids", "int64", ["n"]))
    x = g.Add(
        g.MatMul(x, g.parameter(prefix + "body", random(101))),
        g.parameter(prefix + "bias", random(102, WIDTH)),
    )
    g.output(g.MatMul(g.Tanh(x), g.parameter(prefix + "head", random(seed))), "y", "float32", ["n", WIDTH])
    return g.model()


def expected(seed):
    return np.tanh(random(100, 40, WIDTH)[X["ids"]] @ random(101) + random(102, WIDTH)) @ random(seed)


def assert_answers(runnable, seed):
    np.testing.assert_allclose(runnable.run(X)["y"], expected(seed), atol=1e-3)


def save_pair(folder, seed=1, **options):
    """Returns the paths of base.fbm and tuned.fbm."""
    base, overlay = folder / "base.fbm", folder / "tuned.fbm"
    fbmodel.save(tuned(), base, **options)
    fbmodel.save(tuned(seed), overlay, base=base, **options)
    return base, overlay


def borrowed(file):
    base = fbmodel.load(file).origin.contents.base
    return base.names("names") if base else []


def forged(path, name):
    """The file's bytes with one tensor changed, and the checksum that it claims as it was."""
    crafted = Crafted(path.read_bytes())
    tensor = crafted["names"]["tensor"][list(fbmodel.load(path).tensors).index(name)]
    crafted.data[crafted["tensors"]["offset"][tensor] + 2] ^= 0x40
    return bytes(crafted.data)


def key_pair(folder, name="key", curve="SECP256R1", password=None):
    """Returns the paths of the private and the public key."""
    optional("model_signing")
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import ec

    key, private, public = (
        ec.generate_private_key(getattr(ec, curve)()),
        folder / name,
        folder / f"{name}.pub",
    )
    lock = forms.BestAvailableEncryption(password.encode()) if password else forms.NoEncryption()
    private.write_bytes(key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, lock))
    public.write_bytes(
        key.public_key().public_bytes(forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo)
    )
    return private, public
