"""An answer that ends by itself satisfies its schema, and a schema that cannot promise that is refused."""

import datetime
import enum
import json
from typing import Annotated, Literal

import pytest

from fbmodel import ValidationError
from fbmodel.text.generator import CLEANS_AFTER_BPE, GenerationOptions
from tests.support import optional
from tests.text.chats import brisk, byte_level, chat_with, sentencepiece, tokenizers, wish

jsonschema, pydantic = optional("jsonschema"), optional("pydantic")

HELLO = [{"role": "user", "content": "Hi"}]
FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
TEXT, NULL = {"type": "string"}, {"type": "null"}


class Colour(enum.Enum):
    RED, ODD = "red", "é , n't ."


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    born: datetime.date


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=2, max_length=5)
    colour: Colour = pydantic.Field(description="Beside a reference.")
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: tuple[int, bool]
    marks: dict[str, float] | None = None
    heir: "Owner | None" = None


SCHEMAS = [
    Owner.model_json_schema(),
    {},
    {"type": "object"},
    {"type": "integer", "minimum": -17, "exclusiveMaximum": 230, "multipleOf": 7},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "array", "items": {"type": "number", "exclusiveMinimum": -0.25, "maximum": 1.5}, "minItems": 3},
    {"type": "array", "items": {"enum": [1, 'a\n"', None, [2], {"b": 3}]}, "maxItems": 2**31},
    {"type": "string", "pattern": r"^\d{2} , [a-cé]+ \.$"},
    {"type": "array", "items": {"type": "string", "format": "date"}, "minItems": 2, "maxItems": 2},
    {"type": "object", "patternProperties": {"^x": NULL}, "additionalProperties": False, "minProperties": 1},
    {"type": "string", "format": "password", "pattern": r"^[^\x00-\x1f][\x00-\x7f]\t\\v$"},
    {"allOf": [FLAG, {"properties": {"b": TEXT}, "required": ["b"]}]},
    {"type": "object", "properties": {"not": NULL, "if": NULL}, "required": ["not", "other"]},
    FLAG | {"x-guidance": {"key_separator": "="}, "$id": "urn:a", "x-other": {"not": 1}},
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [{"$ref": "#/definitions/a~1b"}, NULL],
        "additionalItems": False,
        "definitions": {"a/b": FLAG},
    },
]


@pytest.fixture(scope="module")
def chat():
    return chat_with(byte_level())


@pytest.mark.parametrize(
    ("tokenizer", "seeds"),
    [
        (byte_level, 3),
        *(pytest.param(kind, 12, marks=pytest.mark.slow) for kind in (byte_level, sentencepiece)),
    ],
)
def test_every_answer_that_ends_by_itself_is_valid(tokenizer, seeds):
    """Each of the checkpoint's settings here would break some."""
    cleans = {"clean_up_tokenization_spaces": True, CLEANS_AFTER_BPE: True}
    backend = tokenizer()
    chat = chat_with(
        backend,
        assets={"tokenizer_config.json": json.dumps(cleans)},
        eos_token_id=[2, 0, backend.token_to_id("null"), 250],
        stop_strings=[","],
        min_new_tokens=300,
        forced_bos_token_id=1,
        forced_eos_token_id=2,
        no_repeat_ngram_size=1,
        num_beams=2,
    )
    generator = chat._generator
    for schema in SCHEMAS:
        made = generator.start_many(
            HELLO, GenerationOptions(schema=schema), range(seeds), max_tokens=300, **brisk(chat)
        )
        for generation in made:
            generation.begin()
        generator.steps.run_until(lambda: generator.steps.is_idle)
        assert [generation.error for generation in made] == [None] * seeds
        ended = ["".join(piece.text for piece in one.outputs) for one in made if not one.was_cut_short]
        assert len(ended) > seeds // 2, schema
        for text in ended:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
            if schema is SCHEMAS[0]:
                Owner.model_validate_json(text)


@pytest.mark.parametrize("tokenizer", [byte_level, sentencepiece])
@pytest.mark.parametrize("text", ['{"a": "é東 , <s"}', '{\n  "a": [\n    1\n  ]\n}', "12"])
def test_what_a_model_wants_to_write_is_left_alone_if_it_is_valid(monkeypatch, tokenizer, text):
    wish(monkeypatch, chat := chat_with(tokenizer()), " " + text)
    assert chat.generate(HELLO, schema={}) == "".join(chat.stream("a", schema={})) == text


@pytest.mark.parametrize(
    ("wanted", "schema"),
    [
        ('{"a": true, "b": 1}', FLAG),
        ('{"a": true, "\\u0061": 1}', FLAG | {"additionalProperties": True}),
        ('"2023-02-29"', TEXT | {"format": "date"}),
        ('"a</s>b"', TEXT),
        ("[0]", {"items": {"exclusiveMinimum": 0, "maximum": 0.5}}),
        ("[-1]", {"items": {"minimum": -1.7, "maximum": -1, "exclusiveMaximum": True}}),
        ("[0.99999999999999999999]", {"items": {"exclusiveMaximum": 1}}),
        ("{" + " " * 60, FLAG),
        ("{" + "\n" * 60, FLAG),
    ],
)
def test_what_it_must_not_write_is_kept_from_it(chat, monkeypatch, wanted, schema):
    wish(monkeypatch, chat, wanted)
    assert not chat.generate(HELLO, len(wanted), schema=schema).startswith(wanted[:20].replace("</s>", ""))


def test_a_whole_answer_ends_without_another_step_and_a_cut_one_says_so(chat, monkeypatch):
    wish(monkeypatch, chat, '{"a":true}')
    for most, is_cut in ((10, False), (9, True)):
        generation = chat._generator.start(
            HELLO, GenerationOptions(schema=FLAG), max_tokens=most, suppress_tokens=[2]
        )
        assert ("".join(generation), generation.was_cut_short) == ('{"a":true}'[:most], is_cut)


def test_seeds_that_share_a_compiled_schema_give_what_each_gives_alone(chat):
    made = chat._generator.start_many(HELLO, GenerationOptions(schema=SCHEMAS[5]), [1, 2], **brisk(chat))
    alone = [chat.generate(HELLO, schema=SCHEMAS[5], seed=seed, **brisk(chat)) for seed in (1, 2)]
    assert ["".join(one).lstrip() for one in made] == alone
    assert alone[0] != alone[1]


def nested(levels, around):
    schema = NULL
    for _ in range(levels):
        schema = around(schema)
    return schema


def doubling(levels, beside):
    below = [beside | {"$ref": f"#/$defs/{n + 1}"} for n in range(levels)]
    definitions = {str(n): {"properties": {"a": one, "b": one}} for n, one in enumerate(below)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(levels): {}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        *(({"items": {key: {}}}, f"has '{key}'") for key in ("not", "if", "contains", "dependentRequired")),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "'uniqueItems'"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "dependencies": {}}, "'dependencies'"),
        ({"type": "object", "minProperties": 2}, "'minProperties'"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 3}]}, "'oneOf' may overlap"),
        (TEXT | {"format": "binary"}, "format 'binary' is not known; leave it out"),
        ({"enum": ["a", ["a\x01"]]}, "'enum' with a control"),
        *(
            ({"pattern": one}, "'pattern' with a control")
            for one in ("a\x7f", r"a[\x1B]", r"a\u0001", r"a\v")
        ),
        (TEXT | {"pattern": "(?=a)"}, "pattern.*look-around"),
        ({"const": 2**60 + 1}, "'const' with so large"),
        ({"$ref": "other.json"}, r"'\$ref' to 'other.json'"),
        ({"$ref": "#/$defs/a"}, "which it lacks"),
        ({"allOf": [NULL, TEXT]}, "Unsatisfiable"),
        ({"properties": []}, "bad value for 'properties'"),
        ({"items": 3}, "3 where a schema must be"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": "\ud800"}, "not JSON"),
        (Owner, "model_json_schema"),
        ({"title": "a" * 2**20}, "characters"),
        ({"minItems": 10**9}, "too large"),
        ({"anyOf": [{}] * 10_001}, "10,000 parts"),
        ({"properties": dict.fromkeys(map(str, range(1001)), NULL)}, "1,000 properties"),
        ({"properties": dict.fromkeys(map(str, range(300)), NULL), "minProperties": 1}, "too large"),
        ({"oneOf": [{"enum": list(range(5000))}] * 2}, "too large"),
        (TEXT | {"pattern": r"\p{L}" * 10_000}, "too large"),
        (nested(101, lambda schema: {"items": schema}), "100 levels"),
        (doubling(30, {"type": "object"}), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_at_once(chat, schema, message):
    with pytest.raises(ValidationError, match=message):
        chat.stream(HELLO, schema=schema)


def test_definitions_that_are_only_referred_to_count_once(chat, monkeypatch):
    wish(monkeypatch, chat, '{"a": {"b": {}}}')
    assert chat.generate(HELLO, schema=doubling(30, {"title": "a"})) == '{"a": {"b": {}}}'


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": 'a"'}, "stop string 'a\"' came up inside the JSON"),
        ({"min_new_tokens": 9}, "min_new_tokens"),
        ({"forced_eos_token_id": 2}, "forced_eos_token_id"),
        ({"forced_bos_token_id": 0}, "forced_bos_token_id"),
        ({"num_beams": 2}, "num_beams"),
        ({"eos_token_id": []}, "ignore_eos"),
        ({"suppress_tokens": [3 + ord("a")]}, "suppress_tokens"),
    ],
)
def test_a_setting_that_would_break_the_answer_is_refused(chat, settings, message):
    with pytest.raises(ValidationError, match=message):
        chat.generate(HELLO, schema=FLAG, **settings)
    assert json.loads(chat.generate(HELLO, schema=FLAG, stop="</s>", num_beams=1)).keys() == {"a"}


def test_a_stop_string_that_does_not_come_up_changes_nothing(chat, monkeypatch):
    wish(monkeypatch, chat, '\n\n{\n "a": true}')
    assert chat.generate(HELLO, schema=FLAG, stop=["\nObservation:", "\n\n", "false"]) == '{\n "a": true}'


def test_a_tokenizer_that_cannot_spell_exactly_is_refused():
    backend = sentencepiece()
    backend.decoder = tokenizers.decoders.WordPiece()
    with pytest.raises(ValidationError, match="cannot spell a text exactly"):
        chat_with(backend).stream(HELLO, schema=FLAG)


@pytest.mark.parametrize("tokenizer", [byte_level, sentencepiece])
def test_the_bytes_of_tokens_add_up_to_their_text(tokenizer):
    generator, text = chat_with(backend := tokenizer())._generator, " é\n東 ~\x7f</s>"
    assert b"".join(map(generator.token_bytes, [*backend.encode(text).ids, 258])) == text.encode()
