"""The file that lists a diffusers pipeline's components."""

from fbmodel.formats.safetensors.reader import read_json_object
from fbmodel.options import DEFAULT_LIMITS
from fbmodel.storage import InputFile

INDEX = "model_index.json"


def components(index: InputFile) -> list[str]:
    """Each is listed with its library and class, which are null for one that the pipeline does without."""
    entries = read_json_object(index, 0, index.size, DEFAULT_LIMITS)
    return [
        name for name, kind in entries.items() if isinstance(kind, list) and any(kind) and name[:1] != "_"
    ]
