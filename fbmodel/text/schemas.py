"""A stranger's JSON schema to one that llguidance enforces in full, and compiles in little time."""

import json
import math
import urllib.parse
from collections.abc import Mapping
from typing import Any

from fbmodel.errors import ValidationError

MOST_CHARACTERS = 1 << 20
# llguidance recurses into each level, and once more for each property and item.
MOST_DEPTH, MOST_PROPERTIES, MOST_ITEMS = 100, 1000, 2000
# In all the schemas of a request: as they are written, and with every $ref and combination multiplied out.
MOST_PARTS, MOST_EXPANDED = 10_000, 200_000

_UNENFORCED = {
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    *("disallow", "divisibleBy", "extends"),
}
# With these values they ask for nothing.
_IDLE = [("uniqueItems", False), ("propertyNames", {"type": "string"})]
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

    parts = expanded = 0


def enforceable(schema: Any, what: str, budget: Budget) -> dict[str, Any]:
    """All that satisfies the result satisfies `schema`. It has no keyword that llguidance would pass over."""
    return _Rewriter(schema, what, budget).rewritten()


class _Rewriter:
    """Each step gives a schema, and a bound on its size once llguidance has multiplied it out."""

    def __init__(self, root: Any, what: str, budget: Budget) -> None:
        self._root, self._what, self._budget = root, what, budget
        self._numbers: dict[str, str] = {}
        self._definitions: dict[str, tuple[Any, int]] = {}
        self._open_objects: list[dict[str, Any]] = []
        self._combines = False

    def rewritten(self) -> dict[str, Any]:
        top, size = self._reference("#", 0)
        self._budget.expanded += size
        self._limit(self._budget.expanded, MOST_EXPANDED, "parts once its $ref and allOf are multiplied out")
        # Nobody wants made-up keys. But in a combination, another part may name them.
        for schema in () if self._combines else self._open_objects:
            schema["additionalProperties"] = False
        return {"$ref": top, "$defs": {number: schema for number, (schema, _) in self._definitions.items()}}

    def _schema(self, given: Any, depth: int) -> tuple[Any, int]:
        self._budget.parts += 1
        self._limit(self._budget.parts, MOST_PARTS, "parts")
        self._limit(depth, MOST_DEPTH, "levels")
        if isinstance(given, bool):
            return given, 1
        if not isinstance(given, dict):
            raise ValidationError(f"{self._what} has {given!r:.80} where a schema must be")
        schema: dict[str, Any] = {}
        own, factors = 1, []
        for key, value in given.items():
            if key in _UNENFORCED and (key, value) not in _IDLE:
                raise self._refusal(key)
            if key == "$id" and given is not self._root:
                raise self._refusal(key, " below its top")
            if key in _PLAIN:
                schema[key] = self._plain(key, value)
                own += len(str(value)) // 100
            elif key in _NAMED_CHILDREN:
                self._limit(len(self._typed(key, value, dict)), MOST_PROPERTIES, "properties in one object")
                children, sizes = self._schemas(list(value.values()), depth)
                schema[key] = dict(zip(value, children, strict=True))
                own += sum(sizes) + sum(map(len, value)) // 100
            elif key in _CHILDREN:
                children, sizes = self._schemas(value if isinstance(value, list) else [value], depth)
                schema[key] = children if isinstance(value, list) else children[0]
                own += sum(sizes)
            elif key in ("allOf", "anyOf", "oneOf"):
                options = self._typed(key, value, list)
                schema[key], sizes = self._schemas(
                    list(map(self._resolvable, options)) if key == "oneOf" else options, depth
                )
                factors += sizes if key == "allOf" else [sum(sizes)]
                self._combines |= key == "oneOf"
            elif key in ("const", "enum"):
                schema[key] = value
                factors.append(self._literal_size(key, value, depth))
            elif key == "$ref":
                schema[key], size = self._reference(self._typed(key, value, str), depth + 1)
                factors.append(size)
        self._combines |= len(factors) + bool(schema.keys() & {*_NAMED_CHILDREN, *_CHILDREN, "required"}) > 1
        self._combines |= bool(factors) and "minProperties" in schema
        self._amend(schema)
        for factor in factors:
            own = min(own * max(factor, 1), MOST_EXPANDED + 1)
        return schema, own

    def _schemas(self, given: list[Any], depth: int) -> tuple[list[Any], list[int]]:
        pairs = [self._schema(one, depth + 1) for one in given]
        return [schema for schema, _ in pairs], [size for _, size in pairs]

    def _amend(self, schema: dict[str, Any]) -> None:
        required = set(schema.get("required", ()))
        # The keys that a schema does not name could all be the same.
        if schema.get("minProperties", 0) > len(required) + 1:
            raise self._refusal("minProperties", " beyond one more than its required keys")
        if not isinstance(schema.get("items"), list):
            schema.pop("additionalItems", None)
        elif "prefixItems" in schema:
            raise self._refusal("prefixItems", " beside a list of items")
        if schema.get("format") in ("date", "date-time"):
            schema.setdefault("allOf", []).append({"pattern": _REAL_DAY})
        is_open = not schema.keys() & {"additionalProperties", "patternProperties", "minProperties"}
        if is_open and schema.get("properties") and required <= schema["properties"].keys():
            self._open_objects.append(schema)

    def _plain(self, key: str, value: Any) -> Any:
        if key == "required":
            self._limit(len(self._typed(key, value, list)), MOST_PROPERTIES, "properties in one object")
            return [self._typed(key, name, str) for name in value]
        if key in _COUNTS:
            count = self._typed(key, int(value) if isinstance(value, float) and not value % 1 else value, int)
            if key.endswith("Length"):
                return min(count, 1 << 30) if key == "maxLength" else count
            if key.startswith("min"):
                self._limit(count, MOST_ITEMS, f"for {key}")
            # llguidance writes a rule for each.
            return min(count, MOST_ITEMS)
        if key == "multipleOf":
            self._literal_size(key, value, 0)
        elif isinstance(value, int) and key in _LOWER + _UPPER and not _is_a_float(value):
            if abs(value) > 1e300:
                raise self._refusal(key, " with so large a number")
            return math.nextafter(value, math.inf if key in _LOWER else -math.inf)
        return value

    def _literal_size(self, key: str, value: Any, depth: int) -> int:
        self._limit(depth, MOST_DEPTH, "levels")
        if isinstance(value, int) and not _is_a_float(value):
            raise self._refusal(key, " with so large a number")
        if isinstance(value, dict):
            self._limit(len(value), MOST_PROPERTIES, "properties in one object")
            value = [*value, *value.values()]
        if isinstance(value, list):
            return 1 + sum(self._literal_size(key, item, depth + 1) for item in value)
        return 1 + len(str(value)) // 100

    def _resolvable(self, option: Any) -> Any:
        """To tell options apart, llguidance looks into a $ref only if a type stands before it."""
        if isinstance(option, dict) and isinstance(pointer := option.get("$ref"), str):
            target = self._target(pointer)
            if isinstance(target, Mapping) and "type" in target:
                return {"type": target["type"]} | option
        return option

    def _reference(self, pointer: str, depth: int) -> tuple[str, int]:
        if pointer not in self._numbers:
            number = self._numbers[pointer] = str(len(self._numbers))
            self._definitions[number] = self._schema(self._target(pointer), depth)
        number = self._numbers[pointer]
        # One that is not defined yet leads back to itself.
        return f"#/$defs/{number}", self._definitions.get(number, (None, 1))[1]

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

    def _typed(self, key: str, value: Any, kind: type) -> Any:
        if type(value) is not kind:
            raise ValidationError(f"{self._what} has a bad value for {key!r}: {value!r:.80}")
        return value

    def _limit(self, count: int, most: int, unit: str) -> None:
        if count > most:
            raise TooLarge(self._what, f"over {most:,} {unit}")

    def _refusal(self, key: str, how: str = "") -> ValidationError:
        return ValidationError(f"{self._what} has {key!r}{how}, which cannot be enforced; leave it out")


def _is_a_float(number: int) -> bool:
    """llguidance keeps every number as one."""
    return abs(number) <= 2**53
