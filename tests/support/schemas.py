"""Structures of many kinds, each with a check that owes nothing to llguidance."""

import json
import re

_WORD = {"type": "string", "maxLength": 6}
_SMALL = {"type": "integer", "minimum": -5, "maximum": 120}


def _object(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = [
    _object(name=_WORD, age=_SMALL),
    _object(colour={"enum": ["red", "grün", "青", None, 3]}, ok={"type": "boolean"}),
    _object(tags={"type": "array", "items": _WORD, "minItems": 1, "maxItems": 3}),
    _object(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, kind={"const": 'a"b'}),
    _object(either={"anyOf": [_SMALL, _object(inner=_WORD), {"type": "null"}]}),
    {"type": "array", "prefixItems": [_SMALL, _WORD], "items": False, "minItems": 2},
    {"type": "object", "properties": {"a": _SMALL, "b": _WORD}, "additionalProperties": False},
    {
        "$ref": "#/$defs/node",
        "$defs": {"node": _object(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
    },
    {"type": "number", "minimum": 0, "maximum": 1},
    {"type": "string", "minLength": 2, "maxLength": 9},
    {},
]
STRUCTURES = [
    *({"json": schema} for schema in SCHEMAS),
    {"json_object": True},
    {"regex": r"[0-9]{1,3}(\.[0-9]{1,3}){3}"},
    {"choice": ["yes", "yes, but", "no", "🦩"]},
    {"grammar": 'start: "(" start ")" | "x"'},
    {"grammar": 'root ::= "(" root ")" | "x"'},
]


def check(structure, text):
    match structure:
        case {"json": schema}:
            import jsonschema

            jsonschema.validate(json.loads(text), schema)
        case {"json_object": True}:
            assert isinstance(json.loads(text), dict)
        case {"regex": pattern}:
            assert re.fullmatch(pattern, text)
        case {"choice": choices}:
            assert text in choices
        case {"grammar": _}:
            depth = len(text) // 2
            assert text == "(" * depth + "x" + ")" * depth
