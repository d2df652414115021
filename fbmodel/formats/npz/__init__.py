"""NumPy's `.npy`, one array behind a text header, and `.npz`, a zip of those."""

from fbmodel.formats.npz.reader import load, verify
from fbmodel.formats.npz.writer import dump, losses

__all__ = ["dump", "load", "losses", "verify"]
