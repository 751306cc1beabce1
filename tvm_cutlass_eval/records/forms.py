"""Builds the values that a type annotation names from JSON data, and has huggingface_hub validate them."""

import functools
from collections.abc import Callable
from dataclasses import is_dataclass
from numbers import Real
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

Build = Callable[[Any, dict[str, Any]], Any]  # makes a dataclass from an object


class Misfit(ValueError):
    """Data of another form. The text, if there is one, says what is wrong with it."""


@functools.cache
def annotations(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _dataclass_from(kind: type, data: dict[str, Any]) -> Any:
    if hasattr(kind, "from_json"):
        return kind.from_json(data, kind.__name__)
    known = annotations(kind)
    return kind(**{key: conformed(known[key], value) for key, value in data.items() if key in known})


def conformed(kind: Any, data: Any, build: Build = _dataclass_from) -> Any:
    """A function among an annotation's extras is a condition on a number."""
    # It imports an HTTP client, which --help should not wait for.
    from huggingface_hub.dataclasses import type_validator

    value = _built(kind, data, build)
    try:
        type_validator("value", value, _without_extras(kind))
    except TypeError:
        raise Misfit from None
    return value


@functools.cache
def _without_extras(kind: Any) -> Any:
    """The validator does not know `Annotated`."""
    return get_type_hints(SimpleNamespace(__annotations__={"value": kind}))["value"]


def _built(kind: Any, data: Any, build: Build) -> Any:
    """Makes the records, tuples and kinds of number that JSON lacks. Other data is left to the validator."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        data = _built(parts[0], data, build)
        if isinstance(data, Real) and not all(holds(data) for holds in parts[1:] if callable(holds)):
            raise Misfit
    elif origin in (Union, UnionType):
        for part in parts:
            data = data if type(data) in parts else _built(part, data, build)
    elif origin in (list, tuple) and isinstance(data, list | tuple):
        kinds = parts if origin is tuple and ... not in parts else parts[:1] * len(data)
        if len(kinds) == len(data):
            return origin(_built(each, item, build) for each, item in zip(kinds, data, strict=True))
    elif origin is dict and isinstance(data, dict):
        return {key: _built(parts[1], item, build) for key, item in data.items()}
    elif is_dataclass(kind) and isinstance(data, dict):
        return build(kind, data)
    elif kind in (int, float) and isinstance(data, Real):
        if isinstance(data, bool):  # older releases of the validator take it for an int
            raise Misfit
        return kind(data) if kind is float or data % 1 == 0 else data
    return data
