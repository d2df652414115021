"""One version of a served file, and what has been compiled from it.

Pictures and speech are imported on need, so that other models start without them.
"""

import enum
import functools
import importlib.util
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from fbmodel.formats.origin import Origin
from fbmodel.ir.graph import Value
from fbmodel.ir.model import Model
from fbmodel.runtime.executable import Executable
from fbmodel.serializer.result import LoadResult
from fbmodel.text.built import BuiltModel, FromStore
from fbmodel.text.model import TextModel
from fbmodel.text.settings import Medium, Settings, built_task
from fbmodel.text.stepping.memory import KeyValueMemory

FORWARD = "forward"

# The package that decodes each, and the extra that brings it.
_DECODERS = {Medium.IMAGE: ("PIL", "vision"), Medium.SPEECH: ("av", "speech")}


class Auto(enum.Enum):
    """A target that the file itself determines, asked for in place of a method's name."""

    # Its `TextModel`, `ImageModel` or `SpeechModel`.
    TASK_MODEL = enum.auto()
    # The method of a caller who names none, which is only known once the file is open.
    DEFAULT_METHOD = enum.auto()


# What of a file a request needs compiled. A string is the name of a root method.
Target: TypeAlias = str | Auto
Compiler: TypeAlias = Callable[[Model, Origin, str], Executable]


class NoSuchTarget(KeyError):
    """The file is there, and is not what was asked for."""

    def __str__(self) -> str:
        return str(self.args[0])


class MissingExtra(NoSuchTarget):
    """The server has no decoder for the model's input."""


def main_target(model: Model) -> Target:
    """What a file is most likely to be asked for."""
    if _why_no_task_model(model, "") is None:
        return Auto.TASK_MODEL
    methods = methods_of(model)
    return FORWARD if FORWARD in methods or not methods else methods[0]


def default_method(model: Model) -> str:
    """A built encoder and decoder have no `forward`."""
    # Only a built file's graphs are looked at, since a prepared one starts without reading them.
    methods = methods_of(model) if built_task(model) else []
    return "encode" if FORWARD not in methods and "encode" in methods else FORWARD


def has_target(model: Model, target: Target) -> bool:
    return main_target(model) is target if target is Auto.TASK_MODEL else target in methods_of(model)


def methods_of(model: Model) -> list[str]:
    return list(model.module.methods) if model.module else []


def _why_no_task_model(model: Model, name: str) -> NoSuchTarget | None:
    """None of these is a fault of the file, which can still be served tensors."""
    if not (task := built_task(model)):
        return NoSuchTarget(
            f"{name!r} takes only tensors; send those to /v2/models/{name}/infer, "
            "or make a model of text, pictures or speech with `fbmodel build`"
        )
    package, extra = _DECODERS.get(task.medium, ("", ""))
    if package and not importlib.util.find_spec(package):
        return MissingExtra(
            f"{name!r} was built for {task}, which needs the package {package!r}; "
            f"install fbmodel on the server with the extra [{extra}]"
        )
    if task.medium is Medium.IMAGE:
        from fbmodel.vision.preprocessing import PREPROCESSING

        if PREPROCESSING not in model.metadata:
            return NoSuchTarget(
                f"{name!r} does not say how to prepare a picture; send tensors to /v2/models/{name}/infer, "
                "or build it again from a checkpoint that has an image processor"
            )
    return None


def _class_for(medium: Medium) -> type[BuiltModel]:
    if medium is Medium.IMAGE:
        from fbmodel.serving.images import ServedImageModel

        return ServedImageModel
    if medium is Medium.SPEECH:
        from fbmodel.speech import SpeechModel

        return SpeechModel
    return TextModel


class _Version:
    """What is compiled from one file, each thing once. It holds no `ServedModel`, which would be a cycle."""

    def __init__(
        self, name: str, model: Model, origin: Origin, compiler: Compiler, memory: KeyValueMemory | None
    ) -> None:
        self.name, self.model, self.loaded = name, model, LoadResult(model, origin)
        self._origin, self._compiler, self._memory = origin, compiler, memory
        self.executables: dict[str, Executable] = {}
        self._lock = threading.RLock()
        self.task_model: BuiltModel | None = None

    def executable(self, method: str) -> Executable:
        if method not in self.executables:
            with self._lock:
                if method not in self.executables:
                    self.executables[method] = self._compiler(self.model, self._origin, method)
        return self.executables[method]

    def built(self, medium: Medium) -> BuiltModel:
        if self.task_model is None or self.task_model._MEDIUM is not medium:
            settings = Settings(self.model, self.name, medium)  # It refuses any medium but the file's.
            with self._lock:
                if self.task_model is None:
                    self.task_model = _class_for(medium)._compiled_by(settings, self.executable, self._memory)
        return self.task_model


class ServedModel(FromStore):
    """One version of a model. It works for as long as it is held, even if its file is replaced or removed.

    `ModelStore.get` gives one. `name` is the model's name in the store, and `method` is the method that `run`
    calls. `version` is the file's content hash, and `loaded` is its `LoadResult`, for metadata and assets.
    `prepared` says whether all of its large weights run in place, and so are shared between processes.

    `TextModel`, `ImageModel` and `SpeechModel` take one, and compile nothing twice. They use the store's
    threads and memory, and so refuse their own arguments for those.
    """

    name: str
    method: str
    version: str
    loaded: LoadResult
    prepared: bool

    def __init__(self, version: _Version, method: str) -> None:
        self._version, self._executable = version, version.executable(method)
        self.name = version.name
        self.method = method
        self.version = str(version.loaded.content_hash)
        self.loaded = version.loaded
        self.prepared = self._executable._runs_in_place

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The name and type of each input that `run` requires."""
        return tuple(self._executable.inputs)

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The name and type of each output that `run` gives."""
        return tuple(self._executable.outputs)

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Run the method on `inputs`, and give its outputs by name. `out` is as for `Executable.run`."""
        return self._executable.run(inputs, out)

    def _built(self, medium: Medium) -> BuiltModel:
        return self._version.built(medium)

    def __repr__(self) -> str:
        return f"<ServedModel {self.name!r}, version {self.version}>"


class ServedFile:
    """The targets of one version that a store has been asked for."""

    def __init__(
        self, name: str, model: Model, origin: Origin, compiler: Compiler, memory: KeyValueMemory | None
    ) -> None:
        self._name, self._model = name, model
        self._version = _Version(name, model, origin, compiler, memory)
        self._methods: dict[str, ServedModel] = {}
        self.loaded = self._version.loaded
        self.version = str(self.loaded.content_hash)

    def in_use(self) -> list[Target]:
        return [*self._version.executables, *[Auto.TASK_MODEL] * (self._version.task_model is not None)]

    def if_compiled(self, target: Target) -> Any:
        """None if it is yet to be compiled."""
        if target is Auto.TASK_MODEL:
            return self._version.task_model
        return self.compiled(target) if self._method(target) in self._version.executables else None

    def check_has(self, target: Target) -> None:
        """A file without `forward` is rather one that cannot be compiled, and the compiler says why."""
        if target is Auto.TASK_MODEL:
            if lack := _why_no_task_model(self._model, self._name):
                raise lack
        elif target not in (FORWARD, Auto.DEFAULT_METHOD) and target not in (
            methods := methods_of(self._model)
        ):
            raise NoSuchTarget(f"{self._name!r} has no method {target!r:.100}; it has {methods}")

    def compiled(self, target: Target) -> Any:
        if target is Auto.TASK_MODEL:
            return self._version.built(task.medium if (task := built_task(self._model)) else Medium.TEXT)
        if (method := self._method(target)) not in self._methods:
            self._methods.setdefault(method, ServedModel(self._version, method))
        return self._methods[method]

    @functools.cached_property
    def _default(self) -> str:
        return default_method(self._model)

    def _method(self, target: Target) -> str:
        return target if isinstance(target, str) else self._default
