"""One version of a served file, and what has been compiled from it."""

import enum
import importlib.util
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from fbmodel.formats.origin import Origin
from fbmodel.ir.graph import Value
from fbmodel.ir.model import Model
from fbmodel.serializer.result import LoadResult
from fbmodel.text.built import BuiltModel
from fbmodel.text.model import TextModel
from fbmodel.text.settings import Medium, Settings, built_task

if TYPE_CHECKING:
    from fbmodel.runtime.executable import Executable

FORWARD = "forward"

# The package that decodes each, and the extra that brings it.
_DECODERS = {Medium.IMAGE: ("PIL", "vision"), Medium.SPEECH: ("av", "speech")}


class Whole(enum.Enum):
    """Asked for in place of a method."""

    BUILT = enum.auto()


# The name of a root method, or the whole file as a model of text, pictures or speech.
Part: TypeAlias = str | Whole
Compiler: TypeAlias = Callable[[Model, Origin, str], "Executable"]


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


class ServedModel:
    """One version of a model. It works for as long as it is held, even if its file is replaced or removed.

    `version` is the file's content hash, and `loaded` gives its metadata and assets.
    `prepared` says whether all of its large weights run in place, and so are shared between processes.
    """

    name: str
    method: str
    version: str
    loaded: LoadResult
    prepared: bool

    def __init__(self, name: str, method: str, loaded: LoadResult, executable: "Executable") -> None:
        self.name = name
        self.method = method
        self.version = str(loaded.content_hash)
        self.loaded = loaded
        self.prepared = executable._runs_in_place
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


class ServedFile:
    """Each method is compiled once, whether it is asked for itself or for the built model."""

    def __init__(self, name: str, model: Model, origin: Origin, compiler: Compiler) -> None:
        self._name, self._model, self._origin, self._compiler = name, model, origin, compiler
        self.loaded = LoadResult(model, origin)
        self.version = str(self.loaded.content_hash)
        self.parts: dict[Part, Any] = {}

    def check_has(self, part: Part) -> None:
        """A file without `forward` is rather one that cannot be compiled, and the compiler says why."""
        if part is Whole.BUILT:
            if lack := _why_not_whole(self._model, self._name):
                raise lack
        elif part != FORWARD and part not in (methods := methods_of(self._model)):
            raise NoSuchPart(f"{self._name!r} has no method {part!r:.100}; it has {methods}")

    def compiled(self, part: Part) -> Any:
        """Call it from one thread at a time."""
        if part not in self.parts:
            if part is Whole.BUILT:
                medium = task.medium if (task := built_task(self._model)) else Medium.TEXT
                self.parts[part] = _class_for(medium)._compiled_by(
                    Settings(self._model, self._name, medium), lambda m: self.compiled(m)._executable
                )
            else:
                executable = self._compiler(self._model, self._origin, part)
                self.parts[part] = ServedModel(self._name, part, self.loaded, executable)
        return self.parts[part]
