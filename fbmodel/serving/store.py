"""ModelStore: a folder of models, each compiled when it is first asked for."""

import contextlib
import copy
import errno
import functools
import itertools
import logging
import math
import os
import stat
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

from fbmodel.errors import ExecutionError, FbmodelError, LimitError
from fbmodel.formats.origin import Origin
from fbmodel.ir.model import Model
from fbmodel.options import DEFAULT_LIMITS, GraphDumpFormat, GraphLoadConfig, Limits, Location
from fbmodel.runtime.compiling import compile_model
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.request import CompileRequest
from fbmodel.serializer.opening import open_model
from fbmodel.serving import served
from fbmodel.serving.file_state import FileState, was_written_over
from fbmodel.serving.loaded_models import LoadedModel, LoadedModels
from fbmodel.serving.served import FORWARD, Auto, ServedFile, ServedModel, Target
from fbmodel.storage.in_use import FilesInUse
from fbmodel.storage.input import FileIdentity
from fbmodel.storage.keys import read_key
from fbmodel.storage.system import after_fork, can_name, descriptor_limit
from fbmodel.storage.urls import refuse_url
from fbmodel.storage.watch import FileChangedError
from fbmodel.text.stepping.memory import KeyValueMemory

SUFFIX = ".fbm"
DEFAULT_MAX_MODELS = 64
_RETRY_SECONDS = 30
_T = TypeVar("_T")

log = logging.getLogger("fbmodel.serving")


class _Refusal(NamedTuple):
    error: FbmodelError | OSError
    state: FileState
    until: float

    def stands(self, file: FileIdentity) -> bool:
        return self.state.is_current(file) and time.monotonic() < self.until


class LoadFailure(NamedTuple):
    """Why a file is not served. `version` is the one that answers, which `is_old` or lacks some method."""

    error: FbmodelError | OSError
    version: str | None = None
    is_old: bool = False


class ModelStore:
    """The `.fbm` files of a folder, or one file, by name without the suffix. Safe to use from many threads.

    `directory` is that folder or file. Only visible files directly in it count, and symlinks are followed.

    - `memory_budget` is the most bytes that the files of the loaded models may add up to. A base counts once.
      A load waits while other loads fill the budget, and a file larger than all of it raises `LimitError`.
    - `max_models` is the most models that stay loaded, and is capped at a quarter of the descriptor limit.
      Beyond either bound, the least recently used model is evicted.
    - `threads` is the number of threads for one run. By default it uses all the cores that it may.
    - With `prepare`, the first use of an unprepared model with convolutions saves a plan in the cache, so
      that processes share those weights too. Without it, the store only uses the plans that exist.
    - `limits` bounds what each file may ask for.
    - With `key`, the path of a public key, only signed files are served, each from a private copy.
    - `prompt_cache` and `key_value_memory` are as for `TextModel`, but for all of its generators together.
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
        prompt_cache: int | None = None,
        key_value_memory: int | None = None,
    ) -> None:
        refuse_url(directory)
        self.directory = os.path.abspath(directory)
        self._only: str | None = None
        if os.path.isfile(self.directory):
            # Whatever makes it no model at all should stop the start.
            open_model(self.directory, GraphDumpFormat.FLATBUFFERS, GraphLoadConfig(limits=limits))
            self.directory, self._only = os.path.split(self.directory)
        else:
            os.scandir(self.directory).close()
        for option, value in (("memory_budget", memory_budget), ("max_models", max_models)):
            if value is not None and value < 1:
                raise ValueError(f"{option} must be at least 1, not {value}")
        self._budget = memory_budget
        # A model or base holds a descriptor. Most are left for connections and the rest of the program.
        descriptors = descriptor_limit()
        self._max_models = max_models if descriptors < 0 else min(max_models, max(descriptors // 4, 1))
        self._request = CompileRequest.of(threads=threads)._replace(is_served=True)
        if key is not None:
            from fbmodel.interop.signature_bundle import PublicKey  # It needs an extra.

            PublicKey(key := read_key(key))  # A bad key should stop the start, not every model.
        self._compiler = functools.partial(_compiled, self._request, prepare and key is None)
        self._config = GraphLoadConfig(limits=limits, key=key)
        self._memory_limits = prompt_cache, key_value_memory
        self._divide_among(1)
        _stores.add(self)

    def _divide_among(self, processes: int) -> None:
        """So many share the machine, and so its memory by default. Call it before the first use."""
        self._processes = processes
        self._start_empty()

    def _start_empty(self) -> None:
        has_own = self._memory_limits != (None, None) or self._processes > 1
        self._memory = KeyValueMemory(*self._memory_limits, self._processes) if has_own else None
        self._loaded = LoadedModels(self._budget, self._max_models)
        # By name, and by the target that failed. None stands for a file that cannot be opened.
        self._refused: dict[str, dict[Target | None, _Refusal]] = {}
        self._lock = threading.Lock()
        self._loading: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()

    def names(self) -> list[str]:
        """The models that the folder holds now, sorted. Opens none of them."""
        if self._only is not None:
            return [name for name in [self._only.removesuffix(SUFFIX)] if self._has(name)]
        with os.scandir(self.directory) as files:
            stems = [f.name.removesuffix(SUFFIX) for f in files if f.name.endswith(SUFFIX) and f.is_file()]
        return sorted(filter(_is_name, stems))

    def resident(self) -> dict[str, int]:
        """The compiled models, least recently used first, with the bytes that each takes of the budget.

        A shared base is counted for the last that uses it, since it stays until that one goes.
        """
        return self._loaded.sizes()

    def get(self, name: str, method: str | None = None) -> ServedModel:
        """The newest sound version of a model's root method. Raises `KeyError` if there is no such thing.

        `method` is by default `forward`, or `encode` for a built encoder and decoder. `name` may also be
        "NAME:METHOD", unless a file has that whole name. The methods of one file count as one model.

        If the file or its base was replaced, this call loads it again, and the old version answers other
        callers meanwhile. If that fails, it gives the old version, or raises the error if there is none.
        A model that the engine could not compile is tried again after 30 seconds.
        """
        stem, named = self._split(name) if method in (None, FORWARD) else (name, method)
        model: ServedModel = self._get(
            stem, Auto.DEFAULT_METHOD if method is None and stem == name else named
        )
        return model

    def _split(self, address: str) -> tuple[str, str]:
        if not isinstance(address, str) or ":" not in address or self._has(address):
            return address, FORWARD
        name, _, method = address.rpartition(":")
        return name, method

    def _get(self, name: str, target: Target) -> Any:
        if found := self._if_compiled(name, target):
            return found
        with self._lock:
            loading = self._loading.setdefault(name, threading.Lock())
        with loading:
            return self._refresh(name, target)

    def _if_compiled(self, name: str, target: Target) -> Any:
        """What `_get` gives, or None if that would have to wait."""
        file, known = self._identify(name), self._loaded.use(name)
        # One caller waits for a replacement to compile. The old version answers the others meanwhile.
        if known and (known.state.is_current(file) or ((lock := self._loading.get(name)) and lock.locked())):
            return known.file.if_compiled(target)
        return None

    def _refresh(self, name: str, target: Target) -> Any:
        file, known = self._identify(name), self._loaded.use(name)
        is_current = known is not None and known.state.is_current(file)
        # With a key its weights are a private copy. Otherwise those that the old version maps may be gone.
        if known and not self._config.key and any(itertools.starmap(was_written_over, known.held.items())):
            self._loaded.drop(name)
            known, is_current = None, False
        old = known.file.if_compiled(target) if known else None
        if old and is_current:
            return old
        # A replacement has to do all that the old version is used for.
        in_use = known.file.in_use() if known and not is_current else []
        if refusal := self._refusal(name, [target, *in_use], file):
            if old:
                return old
            raise copy.copy(refusal.error)
        try:
            if known and is_current:
                with self._remembering_refusal(name, target, known.state):
                    known.file.check_has(target)
                    return known.file.compiled(target)
            # The state is taken before the load, so that no change during it is missed.
            with FilesInUse(strictly=True):
                with self._remembering_refusal(name, None, FileState(file, {}, {})):
                    state = FileState.of(self._path(name), file, self._config)
                return self._load(name, target, in_use, state)
        except (FbmodelError, OSError) as error:
            if known is None or old is None:
                self._identify(name)  # Removed a moment ago is the same as never there.
                raise
            version = known.file.version
            log.warning("%s: still serving version %s, because %s", name, version, str(error))
            return old

    def _load(self, name: str, target: Target, in_use: list[Target], state: FileState) -> Any:
        with contextlib.ExitStack() as reserved:
            with self._remembering_refusal(name, None, state):
                if self._config.key is not None:  # Opening then takes the memory already.
                    self._reserve(reserved, name, {state.file, *filter(None, state.bases.values())})
                model, origin = open_model(self._path(name), GraphDumpFormat.FLATBUFFERS, self._config)
                held = {file.place: file.identity for file in origin.files if file.identity}
                opened = ServedFile(name, model, origin, self._compiler, self._memory)
                opened.check_has(target)
                if self._config.key is None:
                    self._reserve(reserved, name, held.values())
            with self._remembering_refusal(name, target, state):
                compiled = opened.compiled(target)
            for other in filter(functools.partial(served.has_target, model), in_use):
                with self._remembering_refusal(name, other, state):
                    opened.compiled(other)
            self._refused.pop(name, None)
            self._loaded.put(name, LoadedModel(opened, state, held))
        log.info("%s: serving version %s", name, opened.version)
        return compiled

    def _reserve(self, until: contextlib.ExitStack, name: str, files: Collection[FileIdentity]) -> None:
        if self._budget is not None and (nbytes := sum(file.size for file in files)) > self._budget:
            raise LimitError(
                f"{self._path(name)}: takes {nbytes:,} bytes, and the store's whole memory budget is "
                f"{self._budget:,}; raise the budget"
            )
        until.enter_context(self._loaded.room_for(name, files))

    @contextlib.contextmanager
    def _remembering_refusal(self, name: str, target: Target | None, state: FileState) -> Iterator[None]:
        try:
            yield
        except (FbmodelError, OSError) as error:
            # The engine may only have been short of memory or descriptors. Other faults are the file's.
            wait = _RETRY_SECONDS if isinstance(error, ExecutionError) else math.inf
            # These are kept only to be reported, since asking again costs little.
            if isinstance(error, OSError | FileChangedError):
                wait = 0
            # A copy has no traceback, which would keep the file mapped.
            refusal = _Refusal(copy.copy(error), state, time.monotonic() + wait)
            standing = {key: old for key, old in self._refused.get(name, {}).items() if old.state == state}
            self._refused[name] = standing | {target: refusal}
            raise

    def _refusal(self, name: str, targets: list[Target], file: FileIdentity) -> _Refusal | None:
        refusals = self._refused.get(name, {})
        return next((r for r in map(refusals.get, (None, *targets)) if r and r.stands(file)), None)

    def _fault(self, name: str) -> LoadFailure | None:
        """What was wrong when the file, as it is now, was last tried."""
        if not (refusals := self._refused.get(name)):
            return None
        file, known = self._identify(name), self._loaded.peek(name)
        is_old = known is not None and not known.state.is_current(file)
        errors = {
            target: refusal.error for target, refusal in refusals.items() if refusal.state.is_current(file)
        }
        if known and not is_old:
            errors = {
                target: error
                for target, error in errors.items()
                if not (target and known.file.if_compiled(target))
            }
        with contextlib.suppress(FbmodelError, OSError):
            # To be asked for a `forward` that it never had is no fault of a file.
            if FORWARD in errors and not (known and known.file.if_compiled(FORWARD)):
                methods = self._from_index(name, served.methods_of)
                if methods and FORWARD not in methods:
                    del errors[FORWARD]
        version = known.file.version if known else None
        return next((LoadFailure(error, version, is_old) for error in errors.values()), None)

    def _untried(self, name: str, *, again: bool) -> bool:
        """Whether a model in use has another file now, or a refused one is due to be tried `again`."""
        file, known = self._identify(name), self._loaded.peek(name)
        if known and known.state.is_current(file):
            return False
        tried = [
            refusal for refusal in self._refused.get(name, {}).values() if refusal.state.is_current(file)
        ]
        if tried:
            return again and not any(refusal.stands(file) for refusal in tried)
        if not known:
            self._refused.pop(name, None)
        return known is not None

    def _likeliest_target(self, name: str) -> Target:
        """If the file cannot even be opened, any will show why."""
        known = self._loaded.peek(name)
        in_use = known.file.in_use() if known else []

        def likeliest(model: Model) -> Target:
            return next(
                (target for target in in_use if served.has_target(model, target)), served.main_target(model)
            )

        try:
            return self._from_index(name, likeliest)
        except (FbmodelError, OSError):
            return next(iter(in_use), FORWARD)

    def _from_index(self, name: str, read: Callable[[Model], _T]) -> _T:
        """To see what a file is. Nothing is kept, and neither weights nor signature is checked."""
        self._identify(name)
        config = GraphLoadConfig(limits=self._config.limits)
        with FilesInUse(strictly=True):
            return read(open_model(self._path(name), GraphDumpFormat.FLATBUFFERS, config)[0])

    def _has(self, name: str) -> bool:
        """A model that is gone is dropped."""
        try:
            return bool(self._identify(name))
        except KeyError:
            return False

    def _identify(self, name: str) -> FileIdentity:
        try:
            is_ours = _is_name(name) if self._only is None else name == self._only.removesuffix(SUFFIX)
            if is_ours and stat.S_ISREG((status := os.stat(self._path(name))).st_mode):
                return FileIdentity.of(status)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENAMETOOLONG, errno.ELOOP):
                raise
        self._loaded.drop(name)
        self._refused.pop(name, None)
        raise KeyError(f"{self.directory} has no model named {name!r}")

    def _path(self, name: str) -> str:
        return os.path.join(self.directory, self._only or name + SUFFIX)

    def __repr__(self) -> str:
        return f"<ModelStore {self.directory!r}, {len(self.resident())} resident>"


def _compiled(
    request: CompileRequest, prepare: bool, model: Model, origin: Origin, method: str
) -> Executable:
    return compile_model(model, origin, request._replace(method=method), verify=True, share=prepare)


_stores: weakref.WeakSet[ModelStore] = weakref.WeakSet()


def _empty_stores() -> None:
    """A forked child has neither the threads of the compiled models nor those that hold a store's locks."""
    for store in list(_stores):
        store._start_empty()


after_fork(_empty_stores)


def _is_name(name: object) -> bool:
    """A name is that of a visible file directly in the folder."""
    if not isinstance(name, str) or name[:1] in ("", ".") or not name.isprintable():
        return False
    return os.path.basename(name) == name and can_name(f"{name}{SUFFIX}")
