"""A stranger's JSON schema to one that llguidance enforces in full, and compiles in little time."""

import copy
import dataclasses
import json
import math
import re
import urllib.parse
from collections.abc import Mapping, Sized
from typing import Any

from fbmodel.errors import ValidationError

MOST_CHARACTERS = 1 << 20
# llguidance recurses into each level, and once more for each property and item.
MOST_DEPTH, MOST_PROPERTIES, MOST_ITEMS = 100, 1000, 2000
# llguidance keeps each number as a float.
LARGEST_NUMBER = 2**53
# In all the schemas of a request. That much work takes about half a second.
MOST_PARTS, MOST_WORK = 10_000, 200_000

_UNENFORCED = {
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    *("disallow", "divisibleBy", "extends"),
}
# llguidance follows these only with some values.
_DOUBTFUL = {"pattern", "format"}
# With these values they ask for nothing.
_IDLE = [("uniqueItems", False), ("propertyNames", {"type": "string"})]
# OpenAPI and pydantic write these formats, which every string has.
_IDLE_FORMATS = "password", "path", "int32", "int64", "float", "double"
# Only \u spells these characters, and without it llguidance leaves them out of a string.
_CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_CONTROL_ATOM = re.compile(rf"\[?({_CONTROL.pattern}|\\[av]|\\(x|u00)(?i:0[0-7bef]|1.|7f))\]?")
_ATOM = re.compile(r"\[(?:\\.|[^\]\\])*\]?|\\(?:x..|u....|.)|.", re.DOTALL)
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_COUNTS = "minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"
_PLAIN = {"type", "required", "pattern", "format", "multipleOf", *_LOWER, *_UPPER, *_COUNTS}
_CHILDREN = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_NAMED_CHILDREN = {"properties", "patternProperties"}
# llguidance's dates have a year 0, and a 29th of February in every year.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_REAL_DAY = rf"^({_YEAR}-(0[13-9]|1|02-[01]|02-2[0-8])|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"


class TooLarge(ValidationError):
    def __init__(self, what: str, reason: str) -> None:
        super().__init__(f"{what} is too large: it has {reason}; simplify it")


def as_json(value: Any, what: str) -> Any:
    """A copy that has only JSON's types."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
        if len(text) > MOST_CHARACTERS:
            raise TooLarge(what, f"over {MOST_CHARACTERS:,} characters")
        return json.loads(text.encode())
    except TooLarge:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise ValidationError(f"{what} is not JSON: {error}") from None


class Budget:
    """What the schemas of one request have used."""

    parts = work = 0


@dataclasses.dataclass(frozen=True)
class _Cost:
    """Bounds on what llguidance makes of a schema: so many `parts`, with so much more `work` for them.

    Where two schemas both apply, each part of one may be copied for each part of the other.
    """

    parts: int = 0
    work: int = 0

    def __add__(self, other: "_Cost") -> "_Cost":
        return _Cost(self.parts + other.parts, self.work + other.work)

    def __mul__(self, other: "_Cost") -> "_Cost":
        work = self.work * other.parts + self.parts * other.work
        return _Cost(min(self.parts * other.parts, MOST_WORK + 1), min(work, MOST_WORK + 1))


def enforceable(schema: Any, what: str, budget: Budget, *, loosely: bool = False) -> dict[str, Any]:
    """All that satisfies the result satisfies `schema`. It has no keyword that llguidance would pass over.

    `loosely`, it leaves out the keywords that are the usual reasons for a refusal.
    """
    trial = _Rewriter(schema, what, copy.copy(budget), repeats=False, loosely=loosely)
    trial.rewritten()
    return _Rewriter(schema, what, budget, repeats=trial.copies, loosely=loosely).rewritten()


class _Rewriter:
    """Each step gives a schema, and its cost. With `repeats`, a definition costs at each $ref to it.

    It notes whether llguidance `copies` definitions, which it does to combine them with other keywords.
    """

    def __init__(self, root: Any, what: str, budget: Budget, *, repeats: bool, loosely: bool) -> None:
        self._repeats, self._is_loose, self.copies = repeats, loosely, False
        self._root, self._what, self._budget = root, what, budget
        self._numbers: dict[str, str] = {}
        self._definitions: dict[str, tuple[Any, _Cost]] = {}
        self._open_objects: list[dict[str, Any]] = []
        self._combines, self._counts_keys, self._widest = False, False, 0

    def rewritten(self) -> dict[str, Any]:
        top, cost = self._reference("#", 0)
        # To count optional keys, llguidance writes an object out once for each.
        self._budget.work += cost.work + cost.parts * (1 + self._counts_keys * self._widest**2 // 40)
        if self._budget.work > MOST_WORK:
            raise TooLarge(self._what, "too much to compile, once its $ref and allOf are multiplied out")
        # Nobody wants made-up keys. But in a combination, another part may name them.
        for schema in () if self._combines else self._open_objects:
            schema["additionalProperties"] = False
        return {"$ref": top, "$defs": {number: schema for number, (schema, _) in self._definitions.items()}}

    def _schema(self, given: Any, depth: int) -> tuple[Any, _Cost]:
        self._budget.parts += 1
        self._limit(self._budget.parts, MOST_PARTS, "parts")
        self._limit(depth, MOST_DEPTH, "levels")
        if isinstance(given, bool):
            return given, _Cost(1)
        if not isinstance(given, dict):
            raise ValidationError(f"{self._what} has {given!r:.80} where a schema must be")
        schema: dict[str, Any] = {}
        own, factors = _Cost(1), list[_Cost]()
        for key, value in (self._loosened(given) if self._is_loose else given).items():
            if key in _UNENFORCED and (key, value) not in _IDLE:
                raise self._refusal(key)
            if key == "$id" and given is not self._root:
                raise self._refusal(key, " below its top")
            if key == "format" and value in _IDLE_FORMATS:
                continue
            if key in _PLAIN:
                schema[key] = self._plain(key, value)
                own += _Cost(0, _work(key, schema[key]))
            elif key in _NAMED_CHILDREN:
                self._note_keys(self._typed(key, value, dict))
                children, costs = self._schemas(list(value.values()), depth)
                schema[key] = dict(zip(value, children, strict=True))
                own = sum(costs, own + _Cost(0, _work(key, value)))
            elif key in _CHILDREN:
                children, costs = self._schemas(value if isinstance(value, list) else [value], depth)
                schema[key] = children if isinstance(value, list) else children[0]
                own = sum(costs, own)
            elif key in ("allOf", "anyOf", "oneOf", "const", "enum", "$ref"):
                schema[key], costs = self._combined(key, value, depth)
                factors += costs
        has_own = bool(schema.keys() & {*_NAMED_CHILDREN, *_CHILDREN, "required", "minProperties"})
        self._combines |= len(factors) + has_own > 1
        self.copies |= self._combines or (
            len(schema) > 1 and bool(schema.keys() & {"$ref", "anyOf", "allOf"})
        )
        self._counts_keys |= "minProperties" in schema or "maxProperties" in schema
        self._amend(schema)
        for factor in factors:
            own *= factor
        return schema, own

    def _loosened(self, given: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in given.items() if key not in _UNENFORCED and key not in _DOUBTFUL}
        # What is left out may have named more keys.
        self._combines |= bool(given.keys() & {"if", "dependencies", "dependentSchemas", "extends"})
        if "oneOf" in kept:
            kept.setdefault("anyOf", kept.pop("oneOf"))
        return kept

    def _schemas(self, given: list[Any], depth: int) -> tuple[list[Any], list[_Cost]]:
        pairs = [self._schema(one, depth + 1) for one in given]
        return [schema for schema, _ in pairs], [cost for _, cost in pairs]

    def _combined(self, key: str, value: Any, depth: int) -> tuple[Any, list[_Cost]]:
        """A keyword that applies further schemas to the same value, and the cost of each."""
        if key == "$ref":
            pointer, cost = self._reference(self._typed(key, value, str), depth + 1)
            return pointer, [cost]
        if key in ("const", "enum"):
            return value, [self._literal(key, value, depth)]
        if not (options := self._typed(key, value, list)):
            raise ValidationError(f"{self._what} has an empty {key!r}")
        if key == "allOf":
            return self._schemas(options, depth)
        options, costs = self._schemas(
            list(map(self._resolvable, options)) if key == "oneOf" else options, depth
        )
        cost = sum(costs, _Cost())
        if key == "oneOf":
            self._combines, cost = True, cost + _Cost(0, cost.parts**2 // 200)
        return options, [cost]

    def _amend(self, schema: dict[str, Any]) -> None:
        required = set(schema.get("required", ()))
        # The keys that a schema does not name could all be the same.
        if schema.get("minProperties", 0) > len(required) + 1:
            raise self._refusal("minProperties", " beyond one more than its required keys")
        if not isinstance(schema.get("items"), list):
            schema.pop("additionalItems", None)
        elif "prefixItems" in schema:
            raise self._refusal("prefixItems", " beside a list of items")
        _include(schema, *_LOWER, 1)
        _include(schema, *_UPPER, -1)
        if schema.get("format") in ("date", "date-time"):
            schema.setdefault("allOf", []).append({"pattern": _REAL_DAY})
        is_open = not schema.keys() & {"additionalProperties", "patternProperties", "minProperties"}
        if is_open and schema.get("properties") and required <= schema["properties"].keys():
            self._open_objects.append(schema)

    def _plain(self, key: str, value: Any) -> Any:
        if key == "required":
            self._note_keys(self._typed(key, value, list))
            return [self._typed(key, name, str) for name in value]
        if key in _COUNTS:
            count = self._typed(key, int(value) if isinstance(value, float) and not value % 1 else value, int)
            if key.endswith("Length"):
                return min(count, 1 << 30) if key == "maxLength" else count
            if key.startswith("min"):
                self._limit(count, MOST_ITEMS, f"for {key}")
            # llguidance writes a rule for each.
            return min(count, MOST_ITEMS)
        if key in (*_LOWER, *_UPPER) and abs(self._typed(key, value, int, float, bool)) > LARGEST_NUMBER:
            if (value > 0) == (key in _LOWER):
                raise self._refusal(key, " with so large a number")
            return LARGEST_NUMBER if value > 0 else -LARGEST_NUMBER
        if key == "pattern" and any(
            map(_CONTROL_ATOM.fullmatch, _ATOM.findall(self._typed(key, value, str)))
        ):
            raise self._refusal(key, " with a control character")
        if key == "multipleOf":
            self._literal(key, value, 0)
        return value

    def _literal(self, key: str, value: Any, depth: int) -> _Cost:
        self._limit(depth, MOST_DEPTH, "levels")
        if isinstance(value, int | float) and abs(value) > LARGEST_NUMBER:
            raise self._refusal(key, " with so large a number")
        if isinstance(value, str) and _CONTROL.search(value):
            raise self._refusal(key, " with a control character")
        if isinstance(value, dict):
            self._note_keys(value)
            return self._literal(key, list(value.values()), depth) + _Cost(0, _work("properties", value))
        if isinstance(value, list):
            return sum((self._literal(key, item, depth + 1) for item in value), _Cost(1))
        return _Cost(1, 3 + len(str(value)) // 100)

    def _note_keys(self, keys: Sized) -> None:
        self._widest = max(self._widest, len(keys))
        self._limit(len(keys), MOST_PROPERTIES, "properties in one object")

    def _resolvable(self, option: Any) -> Any:
        """To tell options apart, llguidance looks into a $ref only if a type stands before it."""
        if isinstance(option, dict) and isinstance(pointer := option.get("$ref"), str):
            target = self._target(pointer)
            if isinstance(target, Mapping) and "type" in target:
                return {"type": target["type"]} | option
        return option

    def _reference(self, pointer: str, depth: int) -> tuple[str, _Cost]:
        if is_new := pointer not in self._numbers:
            number = self._numbers[pointer] = str(len(self._numbers))
            self._definitions[number] = self._schema(self._target(pointer), depth)
        number = self._numbers[pointer]
        # One that is not defined yet leads back to itself.
        counts = is_new or (self._repeats and number in self._definitions)
        return f"#/$defs/{number}", self._definitions[number][1] if counts else _Cost(1)

    def _target(self, pointer: str) -> Any:
        first, *steps = urllib.parse.unquote(pointer).split("/")
        if first != "#":
            raise self._refusal("$ref", f" to {pointer!r:.80}, and not to a path such as '#/$defs/Name'")
        target = self._root
        try:
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            raise ValidationError(f"{self._what} has a $ref to {pointer!r:.80}, which it lacks") from None
        return target

    def _typed(self, key: str, value: Any, *kinds: type) -> Any:
        if type(value) not in kinds:
            raise ValidationError(f"{self._what} has a bad value for {key!r}: {value!r:.80}")
        return value

    def _limit(self, count: int, most: int, unit: str) -> None:
        if count > most:
            raise TooLarge(self._what, f"over {most:,} {unit}")

    def _refusal(self, key: str, how: str = "") -> ValidationError:
        return ValidationError(f"{self._what} has {key!r}{how}, which cannot be enforced; leave it out")


def _include(schema: dict[str, Any], inclusive: str, exclusive: str, inwards: int) -> None:
    """Move an exclusive bound a little inwards. llguidance lets 0 pass for a number in (0, 0.5]."""
    bound = schema.pop(exclusive, False)
    # In draft 4 it is a flag.
    if isinstance(bound, bool):
        bound = schema.get(inclusive) if bound else None
    if bound is not None:
        inside = bound + inwards * max(1e-12, math.ulp(bound))
        schema[inclusive] = (max if inwards > 0 else min)(inside, schema.get(inclusive, inside))


def _work(key: str, value: Any) -> int:
    """What a keyword takes to compile, as measured, in units of about 2 microseconds."""
    match key:
        case "pattern" | "format":
            return 200 + 5 * len(str(value))
        case "patternProperties":
            return sum(_work("pattern", pattern) for pattern in value) * len(value)
        case "properties" | "required":
            return len(value) ** 2 // 20 + sum(map(len, value)) // 100
        case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
            return 25
        case "minItems" | "maxItems":
            return int(value) // 4
    return len(str(value)) // 100
