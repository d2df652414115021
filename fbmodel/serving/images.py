"""An image model for strangers' pictures, of which a few kilobytes can take a second and 1 GB to decode."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from fbmodel.runtime.stopping import raise_if_stopped
from fbmodel.vision.model import ImageModel

_LARGE_PIXELS = 4096 * 4096
_decoding_large = threading.Lock()


class ServedImageModel(ImageModel):
    """A process decodes one large picture at a time, and none for a run that has been stopped."""

    @contextlib.contextmanager
    def _size_check(self) -> Iterator[Callable[[int, int], None]]:
        def admit(height: int, width: int) -> None:
            self._preprocessing.check_size(height, width)
            if height * width > _LARGE_PIXELS:
                held.enter_context(_decoding_large)
            raise_if_stopped()

        with contextlib.ExitStack() as held:
            yield admit
