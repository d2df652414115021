"""ModelStore: a folder of models, each compiled when it is first asked for."""

import copy
import errno
import itertools
import logging
import math
import os
import resource
import stat
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fbmodel.errors import ExecutionError, FbmodelError, LimitError
from fbmodel.ir.graph import Value
from fbmodel.options import DEFAULT_LIMITS, GraphDumpFormat, GraphLoadConfig, Limits, Location
from fbmodel.runtime.compiling import compile_for_serving
from fbmodel.runtime.request import CompileRequest
from fbmodel.serializer.opening import open_model
from fbmodel.serializer.result import LoadResult
from fbmodel.serving.watching import Watched, bases_of, is_unchanged, signatures_of, was_written_over
from fbmodel.storage.input import FileIdentity
from fbmodel.storage.keys import read_key

if TYPE_CHECKING:
    from fbmodel.runtime.executable import Executable

SUFFIX = ".fbm"
DEFAULT_MAX_MODELS = 64
_RETRY_SECONDS = 30

log = logging.getLogger("fbmodel.serving")


class ServedModel:
    """One version of a model. It works for as long as it is held, even if its file is replaced or removed.

    `version` is the file's content hash, and `loaded` gives its metadata and assets.
    `prepared` says whether it runs in place, from its file or the cache, and so shares its weights.
    """

    name: str
    version: str
    loaded: LoadResult
    prepared: bool

    def __init__(self, name: str, loaded: LoadResult, executable: "Executable", prepared: bool) -> None:
        self.name = name
        self.version = str(loaded.content_hash)
        self.loaded = loaded
        self.prepared = prepared
        self._executable = executable

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(self._executable.inputs)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(self._executable.outputs)

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The same as `Executable.run`."""
        return self._executable.run(inputs, out)

    def __repr__(self) -> str:
        return f"<ServedModel {self.name!r}, version {self.version}>"


class _Version(NamedTuple):
    file: FileIdentity
    bases: Watched
    signatures: Watched

    def is_current(self, file: FileIdentity) -> bool:
        return self.file == file and is_unchanged(self.bases) and is_unchanged(self.signatures)


class _Resident(NamedTuple):
    """`held` has the files whose bytes it uses, by path: its own and its base."""

    model: ServedModel
    version: _Version
    held: dict[str, FileIdentity]


class _Refusal(NamedTuple):
    error: FbmodelError
    version: _Version
    until: float


class ModelStore:
    """The `.fbm` files of a folder, by name without the suffix. Safe to use from many threads.

    It keeps at most `max_models` compiled, whose files add up to at most `memory_budget` bytes. A base
    counts once. With `prepare`, a model's first use on a machine fills the ahead-of-time cache. With `key`,
    the path of a public key, only signed files are served, each from a private copy and with no cache.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        memory_budget: int | None = None,
        max_models: int = DEFAULT_MAX_MODELS,
        threads: int | None = None,
        prepare: bool = True,
        limits: Limits = DEFAULT_LIMITS,
        key: Location | None = None,
    ) -> None:
        self.directory = os.path.abspath(directory)
        os.scandir(self.directory).close()
        for option, value in (("memory_budget", memory_budget), ("max_models", max_models)):
            if value is not None and value < 1:
                raise ValueError(f"{option} must be at least 1, not {value}")
        self._budget = memory_budget
        # A model or base holds a descriptor. Most are left for connections and the rest of the program.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_models = max_models if descriptors < 0 else min(max_models, max(descriptors // 4, 1))
        self._request = CompileRequest.of(None, "forward", threads, None)._replace(shares_cores=True)
        if key is not None:
            from fbmodel.interop.signature_bundle import PublicKey

            PublicKey(key := read_key(key))  # A bad key should stop the start, not every model.
        self._prepare = prepare and key is None
        self._config = GraphLoadConfig(limits=limits, key=key)
        self._start_empty()
        _stores.add(self)

    def _start_empty(self) -> None:
        self._lock = threading.Lock()
        self._resident: OrderedDict[str, _Resident] = OrderedDict()
        self._refused: dict[str, _Refusal] = {}
        self._loading: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()

    def names(self) -> list[str]:
        """The models that the folder holds now, sorted. Opens none of them."""
        with os.scandir(self.directory) as files:
            stems = [f.name.removesuffix(SUFFIX) for f in files if f.name.endswith(SUFFIX) and f.is_file()]
        return sorted(filter(_is_name, stems))

    def resident(self) -> dict[str, int]:
        """The compiled models, least recently used first, with the bytes that each takes of the budget.

        A shared base is counted for the last that uses it, since it stays until that one goes.
        """
        with self._lock:
            users = {
                file: name for name, resident in self._resident.items() for file in resident.held.values()
            }
            taken = dict.fromkeys(self._resident, 0)
        for file, name in users.items():
            taken[name] += file.size
        return taken

    def get(self, name: str) -> ServedModel:
        """The newest sound version of a model. Raises `KeyError` if the folder has none by that name."""
        file = self._identify(name)
        with self._lock:
            known = self._use(name)
        if known and known.version.is_current(file):
            return known.model
        with self._lock:
            loading = self._loading.setdefault(name, threading.Lock())
        # One caller waits for a replacement to compile. The old version answers the others meanwhile.
        if not loading.acquire(blocking=known is None):
            assert known is not None
            return known.model
        try:
            return self._refresh(name)
        finally:
            loading.release()

    def _refresh(self, name: str) -> ServedModel:
        file = self._identify(name)
        with self._lock:
            known, refusal = self._use(name), self._refused.get(name)
        if known and known.version.is_current(file):
            return known.model
        # With a key its weights are a private copy. Otherwise those that the old version maps may be gone.
        if known and not self._config.key and any(itertools.starmap(was_written_over, known.held.items())):
            with self._lock:
                self._resident.pop(name, None)
            known = None
        if refusal and refusal.version.is_current(file) and time.monotonic() < refusal.until:
            if known:
                return known.model
            raise copy.copy(refusal.error)
        # Taken before the load, so that no change during it is missed.
        path, limits = self._path(name), self._config.limits
        version = _Version(file, bases_of(path, limits), signatures_of(path) if self._config.key else {})
        try:
            return self._load(name, version)
        except (FbmodelError, OSError) as error:
            if isinstance(error, FbmodelError):
                # The engine may only have been short of memory or descriptors. Other faults are the file's.
                wait = _RETRY_SECONDS if isinstance(error, ExecutionError) else math.inf
                # A copy has no traceback, which would keep the file mapped.
                self._refused[name] = _Refusal(copy.copy(error), version, time.monotonic() + wait)
            if known is None:
                self._identify(name)  # Removed a moment ago is the same as never there.
                raise
            log.warning("%s: still serving version %s, because %s", name, known.model.version, str(error))
            return known.model

    def _load(self, name: str, version: _Version) -> ServedModel:
        if self._config.key is not None:  # Opening then takes the memory already.
            self._make_room(name, [version.file, *filter(None, version.bases.values())][:2], None)
        model, origin = open_model(self._path(name), GraphDumpFormat.FLATBUFFERS, self._config)
        held = {file.place: file.identity for file in origin.files if file.identity}
        self._make_room(name, held.values(), None)
        executable, prepared = compile_for_serving(model, origin, self._request, prepare=self._prepare)
        served = ServedModel(name, LoadResult(model, origin), executable, prepared)
        self._make_room(name, held.values(), _Resident(served, version, held))
        self._refused.pop(name, None)
        log.info("%s: serving version %s", name, served.version)
        return served

    def _make_room(self, name: str, files: Collection[FileIdentity], newcomer: _Resident | None) -> None:
        """Evict other models until `files` fit under `name`, and put `newcomer` there if it is ready."""
        if self._budget is not None and (nbytes := sum(file.size for file in files)) > self._budget:
            raise LimitError(
                f"{self._path(name)}: takes {nbytes:,} bytes, and the store's whole memory budget is "
                f"{self._budget:,}; raise the budget"
            )
        dropped = []  # Held until the lock is free, as ending a session takes a while.
        with self._lock:
            others = [other for other in self._resident if other != name]

            def total() -> int:
                held = (self._resident[other].held.values() for other in others)
                return sum(file.size for file in set(files).union(*held))

            while len(others) >= self._max_models or (self._budget is not None and total() > self._budget):
                dropped.append(self._resident.pop(others.pop(0)))
            if newcomer:
                dropped.append(self._resident.pop(name, newcomer))
                self._resident[name] = newcomer

    def _use(self, name: str) -> _Resident | None:
        if name in self._resident:
            self._resident.move_to_end(name)
        return self._resident.get(name)

    def _identify(self, name: str) -> FileIdentity:
        try:
            if _is_name(name) and stat.S_ISREG((status := os.stat(self._path(name))).st_mode):
                return FileIdentity.of(status)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENAMETOOLONG, errno.ELOOP):
                raise
        with self._lock:
            self._resident.pop(name, None)
            self._refused.pop(name, None)
        raise KeyError(f"{self.directory} has no model named {name!r}")

    def _path(self, name: str) -> str:
        return os.path.join(self.directory, name + SUFFIX)

    def __repr__(self) -> str:
        return f"<ModelStore {self.directory!r}, {len(self._resident)} resident>"


_stores: weakref.WeakSet[ModelStore] = weakref.WeakSet()


def _empty_stores() -> None:
    """A forked child has neither the threads of the compiled models nor those that hold a store's locks."""
    for store in list(_stores):
        store._start_empty()


os.register_at_fork(after_in_child=_empty_stores)


def _is_name(name: object) -> bool:
    """A name is that of a visible file directly in the folder."""
    return isinstance(name, str) and name[:1] not in ("", ".") and name.isprintable() and "/" not in name
