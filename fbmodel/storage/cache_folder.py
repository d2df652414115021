"""Where the cache is."""

import os

from fbmodel.storage import system


def folder() -> str:
    if chosen := os.environ.get("FBMODEL_CACHE_DIR"):
        return os.path.realpath(os.path.expanduser(chosen))
    # Real, because the engine refuses data files that it reaches through a symlink.
    return os.path.realpath(os.path.join(system.caches_folder(), "fbmodel"))
