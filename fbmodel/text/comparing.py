"""compare: how far one model's answers are from another's."""

from collections.abc import Iterable

from fbmodel.errors import ValidationError
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.text import agreement, span_agreement
from fbmodel.text.comparison import Comparison
from fbmodel.text.corpus import Item, Texts, as_items
from fbmodel.text.divergence import divergence, speech_divergence
from fbmodel.text.settings import TOKENIZER, Task
from fbmodel.text.subject import Comparable, Subject, unlike
from fbmodel.wording import listed

_MEASURES = {
    Task.GENERATION: divergence,
    Task.ENTITIES: span_agreement.of_taggers,
    Task.QUESTIONS: span_agreement.of_answerers,
}


def compare(
    reference: Comparable, other: Comparable, texts: Texts | None = None, *, limits: Limits = DEFAULT_LIMITS
) -> Comparison:
    """Run both models on the same inputs. Each is anything that `TextModel` takes, or a `TextModel`.

    `texts` are strings, or `pathlib.Path`s of text files. Without them, a generator is compared on text that
    the reference writes from a fixed seed, other text models on sample sentences, and any other graph on
    seeded random inputs.
    """
    items = None if texts is None else as_items(texts)
    return compared(Subject(reference, "the reference", limits), Subject(other, "the other", limits), items)


def compared(reference: Subject, other: Subject, texts: Iterable[Item] | None) -> Comparison:
    for subject in (reference, other):
        if subject.model.module is None:
            raise ValidationError(f"{subject.name}: holds only tensors, and no graph to run; build it first")
    if reference.task is not other.task:
        tasks = " and ".join(subject.task or "none" for subject in (reference, other))
        raise unlike(reference, other, f"the tasks that they were built for are {tasks}")
    if reference.task in (Task.CLASSIFICATION, Task.ENTITIES, Task.IMAGE_CLASSIFICATION):
        _check_labels(reference, other)
    if texts is not None:
        require_text_model(reference)
    if reference.task is Task.SPEECH:
        _check_tokens(reference, other)
        return speech_divergence(reference, other)
    if reference.task is None or not reference.task.is_of_text:
        return agreement.of_graphs(reference, other)
    _check_tokens(reference, other)
    return _MEASURES.get(reference.task, agreement.of_texts)(reference, other, texts)


def require_text_model(subject: Subject) -> None:
    if subject.task is None or not subject.task.is_of_text:
        raise ValidationError(f"{subject.name}: is no text model from `fbmodel build`; leave the texts out")


def _check_labels(reference: Subject, other: Subject) -> None:
    first, second = (subject.model.metadata.get("labels") for subject in (reference, other))
    if first != second:
        shown = (listed(map(str, names if isinstance(names, list) else ())) for names in (first, second))
        raise unlike(reference, other, "their labels are [{}] and [{}]".format(*shown))


def _check_tokens(reference: Subject, other: Subject) -> None:
    """By what the ids stand for, since a GGUF gives the same tokens in other bytes.

    Added tokens do not count: a fine-tune renames spare ones, and a GGUF pads its list with them.
    """
    if reference.model.assets.get(TOKENIZER) == other.model.assets.get(TOKENIZER):
        return
    backends = [subject.tokenizer.backend for subject in (reference, other)]
    added = {number for backend in backends for number in backend.get_added_tokens_decoder()}
    # A model with more tokens than the other shows in its logits, or cannot be given them.
    for number in range(min(backend.get_vocab_size() for backend in backends)):
        first, second = (backend.id_to_token(number) for backend in backends)
        if first != second and number not in added:
            difference = f"their tokenizers differ, and token {number:,} is {first!r} and {second!r}"
            raise unlike(reference, other, difference)
