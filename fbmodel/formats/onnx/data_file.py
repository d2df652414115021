"""Choose and write the file that holds an ONNX model's external data, so that the two stay a pair."""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Iterable, Iterator

from fbmodel.errors import FbmodelError, SerializationError
from fbmodel.formats.onnx.reader import read
from fbmodel.options import GraphDumpConfig, GraphLoadConfig, Limits
from fbmodel.storage import OutputFile, open_input
from fbmodel.storage.output import HashingWriter
from fbmodel.storage.places import is_same_place
from fbmodel.storage.urls import is_url

_SUFFIX = ".data"
_log = logging.getLogger("fbmodel")


@contextlib.contextmanager
def data_file(target: OutputFile, config: GraphDumpConfig) -> Iterator[tuple[str, HashingWriter]]:
    """Yield the name by which the model refers to its data, and a stream for that data.

    It is NAME.data, or NAME.1.data and so on where that file belongs to something else. A save follows a
    link, so the data lies beside the link's target.
    """
    model, link_folder = target.path_in_folder(), None
    if not is_url(model):
        model, link_folder = os.path.realpath(model), os.path.realpath(os.path.dirname(model))
    place = _free_place(model, link_folder, target.spared, config.limits)
    with (data := target.companion(place)).sequential(durable=config.durable) as stream:
        yield os.path.basename(place), stream
    if place != model + _SUFFIX:
        _log.warning(
            "%s: its data is in %s, as %s may be another model's",
            target.name,
            data.name,
            OutputFile(model + _SUFFIX).name,
        )


def _free_place(model: str, link_folder: str | None, spared: tuple[str, ...], limits: Limits) -> str:
    own_data = functools.cache(lambda: _data_files(model, limits))
    for number in itertools.count():
        place = f"{model}.{number}{_SUFFIX}" if number else model + _SUFFIX
        if link_folder is None:
            is_taken = _remote_exists(place)
            if is_taken is None:
                return f"{model}.{os.urandom(8).hex()}{_SUFFIX}"
        else:
            # Whatever a link leads to may be another model's data too.
            seen = os.path.join(link_folder, os.path.basename(place))
            if os.path.islink(place) or (os.path.lexists(seen) and os.path.realpath(seen) != place):
                continue
            is_taken = os.path.exists(place)
        if not is_taken or (_is_among(place, own_data()) and not _is_among(place, spared)):
            break
    return place


def _is_among(place: str, others: Iterable[str]) -> bool:
    return any(is_same_place(place, other) for other in others)


def _data_files(model: str, limits: Limits) -> list[str]:
    """The files that the model which is about to be replaced refers to."""
    try:
        source = open_input(model)
        read(source, GraphLoadConfig(limits=limits))
    except (FbmodelError, OSError):
        return []
    return [file.place for file in source.siblings]


def _remote_exists(url: str) -> bool | None:
    """None if the store lets us write, but not look."""
    try:
        open_input(url)
    except FileNotFoundError:
        return False
    except IsADirectoryError:
        return True
    except SerializationError:
        return None
    return True
