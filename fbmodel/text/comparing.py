"""compare: how far one model's answers are from another's."""

from collections.abc import Iterable

from fbmodel.errors import ValidationError
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.text import agreement, span_agreement
from fbmodel.text.compared_model import Comparable, ComparedModel, ModelPair
from fbmodel.text.comparison import Comparison
from fbmodel.text.corpus import Item, Texts, as_items
from fbmodel.text.divergence import divergence
from fbmodel.text.settings import TOKENIZER, Medium, Task
from fbmodel.wording import listed

_MEASURES = {
    Task.GENERATION: divergence,
    Task.SPEECH: divergence,
    Task.RANKING: agreement.of_rankers,
    Task.ENTITIES: span_agreement.of_taggers,
    Task.QUESTIONS: span_agreement.of_answerers,
}


def compare(
    reference: Comparable, other: Comparable, texts: Texts | None = None, *, limits: Limits = DEFAULT_LIMITS
) -> Comparison:
    """Run two models on the same inputs, and return a `Comparison` of their answers.

    Each is a source, a `LoadResult`, a `Model` or a `TextModel`. Files are opened within `limits`. Both must
    have the same task, tokens and labels, or the same inputs and outputs if they are not built files.

    `texts` are strings, or `pathlib.Path`s of UTF-8 or UTF-16 files. A decoder reads a file as one text, and
    other models read each line as one. A ranker's query, or a question, is the start of a text.
    Without `texts`, a generator is compared on up to 1,024 tokens that the reference writes from a fixed
    seed, and other text models on sample sentences. All other models take only seeded random inputs.
    """
    items = None if texts is None else as_items(texts)
    sides = ComparedModel(reference, "the reference", limits), ComparedModel(other, "the other", limits)
    return compared(ModelPair(*sides), items)


def compared(pair: ModelPair, texts: Iterable[Item] | None) -> Comparison:
    for side in pair:
        if side.model.module is None:
            raise ValidationError(f"{side.name}: holds only tensors, and no graph to run; build it first")
    if (task := pair.reference.task) is not pair.other.task:
        tasks = " and ".join(side.task or "none" for side in pair)
        raise pair.incomparable(f"the tasks that they were built for are {tasks}")
    if task in (Task.CLASSIFICATION, Task.ENTITIES, Task.IMAGE_CLASSIFICATION):
        _check_labels(pair)
    if texts is not None:
        require_text_model(pair.reference)
    if task is None or task.medium is Medium.IMAGE:
        return agreement.of_graphs(pair)
    _check_tokens(pair)
    return _MEASURES.get(task, agreement.of_texts)(pair, texts)


def require_text_model(side: ComparedModel) -> None:
    if side.task is None or not side.task.is_of_text:
        raise ValidationError(f"{side.name}: is no text model from `fbmodel build`; leave the texts out")


def _check_labels(pair: ModelPair) -> None:
    first, second = (side.model.metadata.get("labels") for side in pair)
    if first != second:
        shown = (listed(map(str, names if isinstance(names, list) else ())) for names in (first, second))
        raise pair.incomparable("their labels are [{}] and [{}]".format(*shown))


def _check_tokens(pair: ModelPair) -> None:
    """By what the ids stand for, since a GGUF gives the same tokens in other bytes.

    Added tokens do not count: a fine-tune renames spare ones, and a GGUF pads its list with them.
    """
    if pair.reference.model.assets.get(TOKENIZER) == pair.other.model.assets.get(TOKENIZER):
        return
    backends = [side.tokenizer.backend for side in pair]
    added = {number for backend in backends for number in backend.get_added_tokens_decoder()}
    # A model with more tokens than the other shows in its logits, or cannot be given them.
    for number in range(min(backend.get_vocab_size() for backend in backends)):
        first, second = (backend.id_to_token(number) for backend in backends)
        if first != second and number not in added:
            difference = f"their tokenizers differ, and token {number:,} is {first!r} and {second!r}"
            raise pair.incomparable(difference)
