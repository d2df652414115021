"""Where the cache is. Not by platformdirs, whose import would add 3 ms to each start that checks weights."""

import os
import sys

_USUAL = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")


def folder() -> str:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or _USUAL, "fbmodel")
    # Real, because the engine refuses data files that it reaches through a symlink.
    return os.path.realpath(os.path.expanduser(os.environ.get("FBMODEL_CACHE_DIR") or usual))
