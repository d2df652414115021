"""One version of a served file, and what has been compiled from it."""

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


class Whole(enum.Enum):
    """Asked for in place of a method."""

    BUILT = enum.auto()
    # The method of a caller who names none, which is only known once the file is open.
    DEFAULT = enum.auto()


# The name of a root method, or the whole file as a model of text, pictures or speech.
Part: TypeAlias = str | Whole
Compiler: TypeAlias = Callable[[Model, Origin, str], Executable]


class NoSuchPart(KeyError):
    """The file is there, and is not what was asked for."""

    def __str__(self) -> str:
        return str(self.args[0])


class LacksExtra(NoSuchPart):
    """The server has no decoder for the model's input."""


def main_part(model: Model) -> Part:
    """What a file is most likely to be asked for."""
    if _why_not_whole(model, "") is None:
        return Whole.BUILT
    methods = methods_of(model)
    return FORWARD if FORWARD in methods or not methods else methods[0]


def default_method(model: Model) -> str:
    """A built encoder and decoder have no `forward`."""
    # Only a built file's graphs are looked at, since a prepared one starts without reading them.
    methods = methods_of(model) if built_task(model) else []
    return "encode" if FORWARD not in methods and "encode" in methods else FORWARD


def has_part(model: Model, part: Part) -> bool:
    return main_part(model) is part if part is Whole.BUILT else part in methods_of(model)


def methods_of(model: Model) -> list[str]:
    return list(model.module.methods) if model.module else []


def _why_not_whole(model: Model, name: str) -> NoSuchPart | None:
    """None of these is a fault of the file, which can still be served tensors."""
    if not (task := built_task(model)):
        return NoSuchPart(
            f"{name!r} takes only tensors; send those to /v2/models/{name}/infer, "
            "or make a model of text, pictures or speech with `fbmodel build`"
        )
    package, extra = _DECODERS.get(task.medium, ("", ""))
    if package and not importlib.util.find_spec(package):
        return LacksExtra(
            f"{name!r} was built for {task}, which needs the package {package!r}; "
            f"install fbmodel on the server with the extra [{extra}]"
        )
    if task.medium is Medium.IMAGE:
        from fbmodel.vision.preprocessing import PREPROCESSING

        if PREPROCESSING not in model.metadata:
            return NoSuchPart(
                f"{name!r} does not say how to prepare a picture; send tensors to /v2/models/{name}/infer, "
                "or build it again from a checkpoint that has an image processor"
            )
    return None


def _class_for(medium: Medium) -> type[BuiltModel]:
    if medium is Medium.IMAGE:
        from fbmodel.serving.pictures import ServedImageModel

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
        self.whole: BuiltModel | None = None

    def executable(self, method: str) -> Executable:
        if method not in self.executables:
            with self._lock:
                if method not in self.executables:
                    self.executables[method] = self._compiler(self.model, self._origin, method)
        return self.executables[method]

    def built(self, medium: Medium) -> BuiltModel:
        if self.whole is None or self.whole._MEDIUM is not medium:
            settings = Settings(self.model, self.name, medium)  # It refuses any medium but the file's.
            with self._lock:
                if self.whole is None:
                    self.whole = _class_for(medium)._compiled_by(settings, self.executable, self._memory)
        return self.whole


class ServedModel(FromStore):
    """One version of a model. It works for as long as it is held, even if its file is replaced or removed.

    `version` is the file's content hash, and `loaded` gives its metadata and assets.
    `prepared` says whether all of its large weights run in place, and so are shared between processes.
    `TextModel`, `ImageModel` and `SpeechModel` take one, and compile nothing twice.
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
        return tuple(self._executable.inputs)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(self._executable.outputs)

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The same as `Executable.run`."""
        return self._executable.run(inputs, out)

    def _built(self, medium: Medium) -> BuiltModel:
        return self._version.built(medium)

    def __repr__(self) -> str:
        return f"<ServedModel {self.name!r}, version {self.version}>"


class ServedFile:
    """The parts of one version that a store has been asked for."""

    def __init__(
        self, name: str, model: Model, origin: Origin, compiler: Compiler, memory: KeyValueMemory | None
    ) -> None:
        self._name, self._model = name, model
        self._version = _Version(name, model, origin, compiler, memory)
        self._methods: dict[str, ServedModel] = {}
        self.loaded = self._version.loaded
        self.version = str(self.loaded.content_hash)

    def in_use(self) -> list[Part]:
        return [*self._version.executables, *[Whole.BUILT] * (self._version.whole is not None)]

    def at_hand(self, part: Part) -> Any:
        """None if it is yet to be compiled."""
        if part is Whole.BUILT:
            return self._version.whole
        return self.compiled(part) if self._method(part) in self._version.executables else None

    def check_has(self, part: Part) -> None:
        """A file without `forward` is rather one that cannot be compiled, and the compiler says why."""
        if part is Whole.BUILT:
            if lack := _why_not_whole(self._model, self._name):
                raise lack
        elif part not in (FORWARD, Whole.DEFAULT) and part not in (methods := methods_of(self._model)):
            raise NoSuchPart(f"{self._name!r} has no method {part!r:.100}; it has {methods}")

    def compiled(self, part: Part) -> Any:
        if part is Whole.BUILT:
            return self._version.built(task.medium if (task := built_task(self._model)) else Medium.TEXT)
        if (method := self._method(part)) not in self._methods:
            self._methods.setdefault(method, ServedModel(self._version, method))
        return self._methods[method]

    @functools.cached_property
    def _default(self) -> str:
        return default_method(self._model)

    def _method(self, part: Part) -> str:
        return part if isinstance(part, str) else self._default
