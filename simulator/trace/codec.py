"""Events to and from JSON, and their JSON Schema, all derived from the annotations in `events`.

This needs only the standard library, so that recording works on a server that has only torch.
"""

import dataclasses
import functools
import json
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from simulator.trace.events import EVENT_TYPES, FORMAT, VERSION, Event

try:
    import orjson  # Several times as fast at reading lines, and at writing a batch's sample numbers.
except ImportError:
    orjson = None  # type: ignore[assignment]

_LARGEST_INTEGER = 2**63 - 1
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class _Kind(NamedTuple):
    accepts: Callable[[Any], bool]
    wanted: str
    schema: dict[str, Any]


class _Field(NamedTuple):
    name: str
    kind: _Kind
    default: Any


_SCALARS: dict[Any, _Kind] = {
    int: _Kind(
        lambda value: type(value) is int and 0 <= value <= _LARGEST_INTEGER,
        "a whole number from 0",
        {"type": "integer", "minimum": 0, "maximum": _LARGEST_INTEGER},
    ),
    float: _Kind(
        lambda value: type(value) in (int, float) and abs(value) <= sys.float_info.max, "a number", {"type": "number"}
    ),
    str: _Kind(lambda value: type(value) is str, "text", {"type": "string"}),
    bool: _Kind(lambda value: type(value) is bool, "true or false", {"type": "boolean"}),
    Any: _Kind(lambda value: True, "anything", {}),
}


def _kind_of(annotation: Any) -> _Kind:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None:
        return _SCALARS[annotation]
    if origin is Literal:
        return _Kind(lambda value: value in arguments, f"one of {', '.join(arguments)}", {"enum": list(arguments)})
    inner = _kind_of(arguments[1] if origin is dict else arguments[0])
    if origin is list:
        return _Kind(
            lambda value: type(value) is list and all(map(inner.accepts, value)),
            f"a list, each item {inner.wanted}",
            {"type": "array", "items": inner.schema},
        )
    if origin is dict:
        return _Kind(
            lambda value: type(value) is dict and all(map(inner.accepts, value.values())),
            f"an object, each value {inner.wanted}",
            {"type": "object", "additionalProperties": inner.schema},
        )
    assert origin is types.UnionType and arguments[1] is types.NoneType
    return _Kind(
        lambda value: value is None or inner.accepts(value),
        f"{inner.wanted} or null",
        {"anyOf": [inner.schema, {"type": "null"}]},
    )


@functools.cache
def _fields(event_type: str) -> list[_Field]:
    return [
        _Field(f.name, _kind_of(f.type), f.default if f.default_factory is dataclasses.MISSING else f.default_factory())
        for f in dataclasses.fields(EVENT_TYPES[event_type])
        if f.name != "line"
    ]


def _numbers(values: list[int]) -> str:
    return _dumps(values) if orjson is None else orjson.dumps(values).decode()


@functools.cache
def _writers(event_type: str) -> list[tuple[str, str, Any, Callable[[Any], str]]]:
    """Each field's name, its JSON key, the value that is left out, and its encoder. Integers need no `json`."""
    annotations = {f.name: f.type for f in dataclasses.fields(EVENT_TYPES[event_type])}
    quick: dict[Any, Callable[[Any], str]] = {int: str, int | None: str, list[int]: _numbers}
    return [
        (
            name,
            f',"{name}":',
            dataclasses.MISSING if type(default) in (bool, str) else default,
            quick.get(annotations[name], _dumps),
        )
        for name, _, default in _fields(event_type)
    ]


def encode(event: Event) -> str:
    """One line of JSON. Of the defaults, only numbers and empty values are left out."""
    line = '{"type":"' + event.type + '"'
    for name, key, omitted, write in _writers(event.type):
        if (value := getattr(event, name)) != omitted:
            line += key + write(value)
    return line + "}"


def decode(record: dict[str, Any], line: int) -> Event | None:
    """The event, or None for a type that this version does not know. Raises ValueError naming a bad field."""
    event_type = record.get("type")
    if not isinstance(event_type, str):
        raise ValueError("the event has no 'type'")
    if event_type not in EVENT_TYPES:
        return None
    try:
        event: Event | None = _decoder(event_type)(record, line)
    except KeyError:
        event = None
    if event is None:
        for name, kind, default in _fields(event_type):
            if name in record and not kind.accepts(record[name]):
                raise ValueError(f"'{name}' of a {event_type} event must be {kind.wanted}, not {record[name]!r:.40}")
            if name not in record and default is dataclasses.MISSING:
                raise ValueError(f"the {event_type} event has no '{name}'")
    return event


@functools.cache
def _decoder(event_type: str) -> Any:
    """Compiled, as `dataclasses` compiles `__init__`: a loop over the fields is far slower. None if invalid."""
    inline = {
        id(_SCALARS[int]): f"type(v) is int and 0 <= v <= {_LARGEST_INTEGER}",
        id(_SCALARS[str]): "type(v) is str",
    }
    names: dict[str, Any] = {"cls": EVENT_TYPES[event_type], "new": object.__new__}
    body = ["event = new(cls)", "event.line = line"]
    for name, kind, default in _fields(event_type):
        names[f"accepts_{name}"] = kind.accepts
        body.append(
            f"v = record[{name!r}]" if default is dataclasses.MISSING else f"v = record.get({name!r}, {default!r})"
        )
        body += [f"if not ({inline.get(id(kind), f'accepts_{name}(v)')}): return None", f"event.{name} = v"]
    exec("\n    ".join(["def decode(record, line):", *body, "return event"]), names)
    return names["decode"]


def loads(line: bytes) -> Any:
    """orjson is stricter than `json`, which therefore has the last word."""
    if orjson is not None:
        try:
            return orjson.loads(line)
        except ValueError:
            pass
    return json.loads(line.decode(errors="surrogatepass"))


def json_schema() -> dict[str, Any]:
    """The schema of one line of a trace."""
    header = {
        "description": "Line 1.",
        "properties": {
            "format": {"const": FORMAT},
            "version": {"const": VERSION},
            "requires": _kind_of(list[str]).schema,
            "provenance": {"type": "object"},
        },
        "required": ["format", "version"],
    }
    events = {
        name: {
            "description": cls.__doc__,
            "properties": {"type": {"const": name}} | {f.name: f.kind.schema for f in _fields(name)},
            "required": ["type", *(f.name for f in _fields(name) if f.default is dataclasses.MISSING)],
        }
        for name, cls in EVENT_TYPES.items()
    }
    unknown = {
        "description": "Readers skip event types that they do not know.",
        "properties": {"type": {"type": "string", "not": {"enum": list(events)}}},
        "required": ["type"],
    }
    definitions = {"header": header, **events, "unknown": unknown}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"One line of a {FORMAT} trace, version {VERSION}",
        "type": "object",
        "anyOf": [{"$ref": f"#/$defs/{name}"} for name in definitions],
        "$defs": definitions,
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
