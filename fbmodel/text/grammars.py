"""Schemas and the calls of tools as llguidance's matchers."""

import contextlib
import json
import re
from typing import Any

from fbmodel.errors import ValidationError, require
from fbmodel.text.schemas import Budget, TooLarge, as_json, enforceable
from fbmodel.text.tool_call_format import ID, ToolCallFormat
from fbmodel.text.tools import ID_LENGTH, Tools
from fbmodel.text.vocabulary import Vocabulary

# llguidance would force the tokens that the tokenizer gives a fixed text. SentencePiece's begin with a space.
_HEAD = '%llguidance {"no_forcing": true}\nLEAD: /[ \\n]{1,3}/\n'
# Spaces are bounded, or a model could write them without end. Templates write arguments on one line.
_IN_ANSWERS, _IN_CALLS = r" |\n[ \t]{0,40}", " "
# With \u a key could be spelled a second way, and so be given a value that its schema forbids.
_ESCAPES = 'nrbtf\\"'
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = _ANY_OBJECT | {"additionalProperties": False}


def of_schema(schema: Any, vocabulary: Vocabulary) -> Any:
    if not isinstance(schema, dict):
        raise ValidationError(
            f"a schema must be a dict, such as pydantic's model_json_schema() gives, not {schema!r:.80}"
        )
    rule = _json(enforceable(as_json(schema, "the schema"), "the schema", Budget()), _IN_ANSWERS)
    return _compiled(f"start: LEAD? answer\nanswer: {rule}", "the schema", vocabulary)


def of_calls(tools: Tools, form: ToolCallFormat, vocabulary: Vocabulary) -> Any:
    def syntax(text: str) -> str:
        return _call_syntax(text, vocabulary)

    more = f"({syntax(form.between)} call)*" if tools.is_parallel and form.between is not None else ""
    calls = " | ".join(f"{syntax(name + form.middle)} arguments{n}" for n, name in enumerate(tools.functions))

    def compiled(*, checks_each: bool) -> Any:
        budget = Budget()
        rules = [f"start: LEAD? {syntax(form.first)} call {more} {syntax(form.last)}", f"call: {calls}"]
        rules += (
            f"arguments{n}: {_arguments(function, tools, budget, vocabulary if checks_each else None)}"
            for n, function in enumerate(tools.functions.values())
        )
        return _compiled("\n".join(rules), "the list of tools", vocabulary)

    with contextlib.suppress(_Uncompiled):
        return compiled(checks_each=False)
    return compiled(checks_each=True)


def _arguments(function: dict[str, Any], tools: Tools, budget: Budget, checker: Vocabulary | None) -> str:
    what, schema = f"the schema of the tool {function['name']!r}", function.get("parameters") or {}
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValidationError(f'{what} must be a dict whose "type" is "object"')
    said = {key for key, value in schema.items() if value not in ({}, []) or key == "additionalProperties"}
    if not schema or ("properties" in schema and said <= {"type", "title", "description", "$schema"}):
        schema = _NO_ARGUMENTS
    for loosely in (False, True):
        try:
            rule = _json(enforceable(_ANY_OBJECT | schema, what, budget, loosely=loosely), _IN_CALLS)
            if checker:
                _compiled(f"start: {rule}", what, checker)
        except ValidationError as error:
            # Nobody asked for this call to be enforced, and one odd tool must not cost an agent all of them.
            if tools.is_required or function.get("strict") or isinstance(error, TooLarge):
                raise
        else:
            return rule
    return _json(_ANY_OBJECT, _IN_CALLS)


def _json(schema: dict[str, Any], spaces: str) -> str:
    options = {"whitespace_pattern": spaces, "json_allowed_escapes": _ESCAPES}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _call_syntax(text: str, vocabulary: Vocabulary) -> str:
    """A marker is its one token. SentencePiece may put a space after it."""
    terms = []
    for position, part in enumerate(vocabulary.parts(text)):
        if position % 2:
            terms.append(f"<[{vocabulary.markers[part]}]>")
        elif part:
            texts = (json.dumps(piece, ensure_ascii=False) if piece else "" for piece in part.split(ID))
            terms += ['" "?'] if position and not part[0].isspace() else []
            terms.append(f" /[A-Za-z0-9]{{{ID_LENGTH}}}/ ".join(texts))
    return " ".join(terms)


class _Uncompiled(ValidationError):
    pass


def _compiled(rules: str, what: str, vocabulary: Vocabulary) -> Any:
    tokenizer, library = vocabulary.for_grammars(), require("llguidance", "text")
    # To prepare a long pattern, it would walk the whole vocabulary, and that for each.
    limits = library.LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
    matcher = library.LLMatcher(tokenizer, _HEAD + rules, log_level=0, limits=limits)
    if problems := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        if re.match("panic|.* too (big|large)", problems):
            raise TooLarge(what, "too much to compile")
        raise _Uncompiled(f"{what} cannot be enforced: {reason(problems)}")
    return matcher


def reason(error: str) -> str:
    """llguidance's own words, without the grammar that it quotes."""
    if "oneOf constraints" in error:
        return "the options of a 'oneOf' may overlap; use 'anyOf'"
    if unknown := re.search(r"Unknown format: (\S{0,80})", error):
        return f"the format {unknown[1]!r} is not known; leave it out, or give a pattern"
    if pattern := re.search(r"regex parse error:\s*([^\n]{0,80}).*?\nerror: ([^\n]*)", error, re.DOTALL):
        return f"the pattern {pattern[1]!r}: {pattern[2]}"
    own = re.split(r"\n +(?:while processing|\d+ \|)|\n<non-verbose", error)[0]
    return re.sub(r"^at \S+: (failed to compile JSON schema: )?", "", own)[:300]
