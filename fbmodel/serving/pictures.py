"""An image model for strangers' pictures, of which a few kilobytes can take a second and 500 MB to decode."""

import contextlib
import threading

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError, ValidationError
from fbmodel.runtime.stopping import run_options
from fbmodel.vision.decoding import Picture, decoded
from fbmodel.vision.model import ImageModel

_LARGE_PIXELS = 4096 * 4096
_decoding_large = threading.Lock()


class ServedImageModel(ImageModel):
    """A process decodes one large picture at a time, and none for a run that has been stopped."""

    def _pixels(self, position: int, picture: Picture) -> NDArray[np.float32]:
        def admit(height: int, width: int) -> None:
            self._preprocessing.check_size(height, width)
            if height * width > _LARGE_PIXELS:
                held.enter_context(_decoding_large)
            if (options := run_options.get()) and options.terminate:
                raise ExecutionError("the run was stopped")

        with contextlib.ExitStack() as held:
            try:
                return self._preprocessing.pixels(decoded(picture, admit))
            except ValidationError as error:
                raise ValidationError(f"picture {position} {error}") from None
