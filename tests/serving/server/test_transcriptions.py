"""The deltas of a transcription, and the end of its decoding. test_tasks.py has the route itself."""

import functools

import numpy as np
import pytest

from fbmodel.errors import ExecutionError
from fbmodel.runtime.stopping import Stopper
from fbmodel.speech import SpeechModel
from tests.serving.tasks import GOLDEN
from tests.support import optional

optional("onnxruntime"), optional("tokenizers")
transcriptions, transcripts, errors = (
    optional(f"fbmodel.serving.server.{name}")
    for name in ("openai.transcriptions", "openai.transcript_formats", "errors")
)


def test_deltas_leave_out_the_spaces_at_both_ends():
    events = transcripts.Events((sent := []).append)
    for text in (" ", "  a ", "  a ", "  a  b "):
        events.grown(text)
    assert [event["delta"] for event in sent] == ["a", "  b"]


def test_decoding_ends_at_the_limit_and_for_a_stopped_run():
    model = SpeechModel(GOLDEN["speech"], threads=1)

    def hear(samples, longest):
        on_read = functools.partial(transcriptions._check_reading, longest)
        return model._transcript((np.broadcast_to(np.float32(0), samples), 16000), on_read=on_read)

    assert hear(48000, 3).duration == 3
    with pytest.raises(errors.TooLarge, match="limit of 3 seconds"):
        hear(10**12, 3)
    (stopper := Stopper()).stop()
    with pytest.raises(ExecutionError, match="was stopped"):
        stopper.call(lambda: hear(10**12, 3))
