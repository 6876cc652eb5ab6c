"""What the formats that do not write JSON need to know of a tool's JSON Schema."""

import json
import re
from typing import Any

from genloop.protocol.chat import Tool

Schema = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "$comment", "$schema", "deprecated")
)
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_PLAIN_KEY = re.compile(r"[\w.-]+")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_TYPE_NAMES = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
_MAX_TYPE_LOOKUPS = 256


def arguments_schema(tool: Tool) -> Schema:
    """The schema that the grammar holds the tool's arguments to."""
    if not tool.strict:
        return {"type": "object"}
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    if is_plain_object(schema):
        # Left free, a model makes up arguments that the function does not take.
        schema.setdefault("additionalProperties", False)
    return schema


def keywords(schema: object) -> set[str]:
    """The keywords that constrain a value."""
    return schema.keys() - _ANNOTATIONS if isinstance(schema, dict) else set()


def is_plain_object(schema: Schema) -> bool:
    """Whether it only lists properties, whose names need no quotes."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    return (
        schema.get("type") == "object"
        and keywords(schema) <= _OBJECT_KEYWORDS
        and not schema.get("additionalProperties")
        and isinstance(properties, dict)
        and all(map(_PLAIN_KEY.fullmatch, properties))
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def can_be_split(root: Schema) -> bool:
    """Whether each property can have a rule of its own."""
    return is_plain_object(root) and not _OTHER_REFERENCE.search(json.dumps(root))


def standing_alone(schema: Any, root: Schema) -> Any:
    """A part of `root`, with the definitions that it may refer to."""
    if not isinstance(schema, dict) or '"$ref"' not in json.dumps(schema):
        return schema
    return schema | {key: root[key] for key in _DEFINITIONS if key in root}


def definition(schema: Any, root: Schema) -> Any:
    """What a schema that is only a reference refers to, and otherwise the schema itself."""
    if keywords(schema) == {"$ref"} and isinstance(schema["$ref"], str):
        match schema["$ref"].split("/"):
            case ["#", group, name] if isinstance(root.get(group), dict):
                return root[group].get(name, schema)
    return schema


def choices(schema: Any) -> list[Any]:
    """The schemas of a plain union, or else only this one."""
    if keywords(schema) == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
        return list(schema["anyOf"])
    if keywords(schema) == {"type"} and isinstance(schema["type"], list) and schema["type"]:
        return [{"type": name} for name in schema["type"]]
    return [schema]


def is_any_string(schema: Any) -> bool:
    return keywords(schema) == {"type"} and schema["type"] == "string"


def string_values(schema: Any) -> list[str]:
    """The values of a plain enum of strings, and otherwise none."""
    if keywords(schema) - {"type"} != {"enum"} or schema.get("type", "string") != "string":
        return []
    values = schema["enum"]
    return values if isinstance(values, list) and all(isinstance(v, str) for v in values) else []


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def types(schema: Any, root: Schema) -> set[str]:
    """The types that a value may have, with integers as numbers. It is empty if none is named."""
    found: set[str] = set()
    waiting = [schema]
    for _ in range(_MAX_TYPE_LOOKUPS):  # References may go round in a circle.
        if not waiting:
            break
        each = definition(waiting.pop(), root)
        if not isinstance(each, dict):
            continue
        names = _as_list(each.get("type"))
        found.update("number" if n == "integer" else n for n in names if isinstance(n, str))
        found.update(map(type_of, _as_list(each.get("enum"))))
        if "const" in each:
            found.add(type_of(each["const"]))
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += _as_list(each.get(keyword))
    return found


def _as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
