import re
from pathlib import Path

import numpy as np
import pytest

import fbmodel

MIB = 1 << 20


@pytest.mark.parametrize(("names", "wanted"), [(None, 182), (["large"], 150), ("small", 32)])
def test_prefetch_makes_resident_what_it_is_asked_for(tmp_path, names, wanted):
    path = tmp_path / "m.fbm"
    sizes = {"large": 150 * MIB + 1, "small": 32 * MIB}
    fbmodel.save({name: np.broadcast_to(np.uint8(1), size) for name, size in sizes.items()}, path)
    loaded = fbmodel.load(path)
    loaded.prefetch(names)
    found = re.search(rf"{re.escape(str(path))}\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S)
    assert wanted <= int(found[1]) / 1024 < wanted + 16
