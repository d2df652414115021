"""Checkpoints that torch would not write: from Python 2, damaged, or made to do harm."""

import random
import zipfile

import pytest

import fbmodel
from fbmodel import CorruptFileError, LimitError
from tests import hostile
from tests.formats.pickled import archive, legacy, tensor, text

WEIGHTS = b"}(" + text("w") + tensor() + text("t") + tensor((3, 2), (1, 3)) + b"u"
LARGE = text("x" * 200_000) + b"q\x00"


@pytest.mark.parametrize("form", [archive, legacy])
def test_the_core_alone_reads_a_checkpoint(form):
    tensors = fbmodel.load(form(WEIGHTS)).tensors
    assert tensors["w"].tolist() == tensors["t"].T.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_python_2_wrote_other_strings_and_dicts():
    items = b"](](U\x02\xc3\xa9" + tensor() + b"e](S'raw'\nU\x01\xffe](U\x01o(iold\nStyle\n}U\x01aI01\nsbee"
    loaded = fbmodel.load(legacy(b"ccollections\nOrderedDict\n" + items + b"\x85R"))
    assert list(loaded.tensors) == ["é"]
    assert dict(loaded.metadata) == {"raw": b"\xff", "o.__class__": "old.Style", "o.a": True}


@pytest.mark.parametrize(
    ("opcodes", "error", "cause"),
    [
        (tensor(offset=1), CorruptFileError, "reaches past its storage"),
        (tensor(strides=(-3, 1)), CorruptFileError, "bad offset, shape or stride"),
        (tensor(strides=(1,)), CorruptFileError, "bad offset, shape or stride"),
        (tensor(key="1"), CorruptFileError, "lacks the data of tensor 'value'"),
        (tensor((1,) * 33, (1,) * 33), LimitError, "max_rank"),
        (tensor((2**20, 2**20), (0, 0)), LimitError, "repeats of its own data"),
        (b"\x8e" + b"\xff" * 8, CorruptFileError, "has no end"),
        (b"h\x07NNN", CorruptFileError, "lacks what it needs"),
        (b"\xff", CorruptFileError, "no opcode"),
        (b")" + b"\x85" * 300_000, LimitError, "max_depth"),
        (b"}" + b")" + b"\x85" * 300_000 + b"Ns", LimitError, "max_depth"),
        # A key that has 2**60 parts, which hashing would never finish.
        (b"}K\x01" + b"2\x86" * 60 + b"Ns", CorruptFileError, "repeats its own parts"),
        (b"(" + LARGE + b"2" * 20_000 + b"l", CorruptFileError, "repeats its own parts"),
        (
            b"(c_codecs\nencode\n" + LARGE + text("latin1") + b"\x86R" + b"2" * 20_000 + b"l",
            CorruptFileError,
            "repeats",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_harmful_pickle_is_refused_with_its_cause(opcodes, error, cause):
    with pytest.raises(error, match=cause):
        fbmodel.load(archive(opcodes))


def test_a_far_place_in_the_memo_and_a_huge_bytearray_take_no_memory():
    opcodes = b"c__builtin__\nbytearray\n\x8a\x06\0\0\0\0\0\x01\x85Rr\xff\xff\xff\xff"
    assert dict(fbmodel.load(archive(opcodes)).metadata) == {
        "__class__": "builtins.bytearray",
        "__args__": (2**40,),
    }


@pytest.mark.parametrize(
    ("size", "subject"), [(2_000_000, "size of its pickle"), (100_000, "size of its objects")]
)
def test_a_pickle_that_inflates_is_within_the_limits(size, subject):
    with pytest.raises(LimitError, match=subject):
        fbmodel.load(
            archive(b"]" * size, zipfile.ZIP_DEFLATED), limits=fbmodel.Limits(max_index_bytes=1 << 20)
        )


def test_a_mutated_pickle_gives_a_model_or_one_of_our_errors():
    chance, refused = random.Random(0), 0
    for _ in range(1000):
        mutated = bytearray(WEIGHTS)
        for _ in range(chance.randint(1, 3)):
            mutated[chance.randrange(len(mutated))] = chance.choice(
                b"()]}012NKQRabelstuo\x85\x86\x88\x8f\x00"
            )
        refused += bool(hostile.walk(chance.choice([archive, legacy])(bytes(mutated))))
    assert 100 < refused < 1000
