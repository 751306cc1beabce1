"""Turns a model's declared input shapes, `--shape` and `--batch` into static shapes."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.importers.limits import check_tensor_size
from tvm_cutlass_eval.zoo.model import ModelRequest

DEFAULT_BATCH = 8

Shape = tuple[int, ...]
DeclaredShape = tuple[int | str, ...]  # a string names a symbolic dimension


class SeveralShapes(InputError):
    """The `--shape`s are for several builds. Only the model's inputs tell, so it is found while loading."""

    def __init__(self, message: str, each: Sequence[tuple[str, ...]] = ()) -> None:
        super().__init__(message)
        self.each = each  # the `--shape`s of each build


def at_batches(requests: Sequence[ModelRequest], batches: Sequence[int | None]) -> list[ModelRequest]:
    return [
        replace(request, batch=batch, batch_overrides=len(batches) > 1)
        for request in requests
        for batch in batches or [request.batch]
    ]


def shape_options(shapes: Mapping[str, Shape]) -> tuple[str, ...]:
    """As they would be typed after `--shape`."""
    return tuple(f"{name}:{format_shape(shape)}" for name, shape in shapes.items() if shape)


def matching_shapes(built: Sequence[Mapping[str, Shape]], request: ModelRequest) -> list[int]:
    """Those of a built file that `--batch` and `--shape` leave."""
    given = _given_shapes(built[0], request.shapes)
    found = [
        index
        for index, shapes in enumerate(built)
        if given.items() <= shapes.items() and request.batch in (None, batch_of(shapes))
    ]
    if not found:
        listed = "; ".join(", ".join(shape_options(shapes)) for shapes in built)
        raise InputError(
            f"{request.source} has its shapes built in ({listed}); choose one, or build it again"
        )
    return found


def batch_of(shapes: Mapping[str, Shape]) -> int:
    return next(iter(next(iter(shapes.values()))), 1)


def format_shape(shape: Sequence[int | str]) -> str:
    return "x".join(map(str, shape)) or "()"


def parse_shape(text: str) -> tuple[str | None, Shape]:
    """The input's name, if there is one, and the sizes in `8x3x224x224`, `(8, 3)` or `images:8x3x640x640`."""
    # The name is greedy, because TensorFlow's own end in ":0".
    named = re.fullmatch(r"(.+)[:=](.*)", text.strip())
    name, sizes = (named[1].strip(), named[2]) if named else (None, text)
    words = re.split(r"\s*[x×*,]\s*|\s+", sizes.strip().strip("()[]").strip(" ,").lower())
    if not all(re.fullmatch(r"[0-9]{1,18}", word) and int(word) > 0 for word in words):
        raise InputError(
            f"Cannot read --shape {text!r}. Give positive sizes, as in 8x3x224x224 or images:8x3x640x640."
        )
    return name, tuple(map(int, words))


def resolve_shapes(declared: Mapping[str, DeclaredShape], request: ModelRequest) -> dict[str, Shape]:
    """`--shape` replaces a declared shape. The batch fills a first dimension that is still symbolic."""
    if request.batch is not None and request.batch < 1:
        raise InputError(f"--batch must be at least 1, not {request.batch}.")
    given = _given_shapes(declared, request.shapes)
    if given and request.batch and request.batch_overrides:
        given = {
            name: (request.batch, *shape[1:]) if isinstance(declared[name][0], str) else shape
            for name, shape in given.items()
        }
    if request.inputs and not request.inputs.is_dir():  # pictures are fitted to the model
        given = _file_shapes(declared, request.inputs, request.batch) | given
    symbols = _bind_symbols(declared, given)
    for shape in declared.values():
        if shape and isinstance(shape[0], str):
            symbols.setdefault(shape[0], request.batch or DEFAULT_BATCH)
    resolved = {name: given.get(name) or _fill(name, shape, symbols) for name, shape in declared.items()}
    for name, sizes in resolved.items():
        check_tensor_size(name, sizes)
    _check_batch(resolved, given, request.batch)
    return resolved


def _given_shapes(declared: Mapping[str, DeclaredShape], texts: Sequence[str]) -> dict[str, Shape]:
    """Shapes without a name go round the inputs that have none. An input's n-th is for the n-th build."""
    parsed = [parse_shape(text) for text in texts]
    named = {name for name, _ in parsed}
    unnamed = itertools.cycle(name for name in declared if name not in named)
    inputs = ", ".join(map(repr, declared))
    too_many = f"There are more --shape options than inputs. The model's inputs are {inputs}."
    given: dict[str, list[Shape]] = {}
    for typed_name, shape in parsed:
        name = typed_name or next(unnamed, None)
        if name is None:
            raise InputError(too_many)
        if name not in declared:
            raise InputError(f"--shape names {name!r}, but the model's inputs are {inputs}.")
        if len(shape) != len(declared[name]):
            raise InputError(
                f"--shape {format_shape(shape)} has {len(shape)} dimensions, but input {name!r} has "
                f"{len(declared[name])}: {format_shape(declared[name])}."
            )
        given.setdefault(name, []).append(shape)
    builds = max(map(len, given.values()), default=1)
    if builds == 1:
        return {name: shapes[0] for name, shapes in given.items()}
    repeated = next(name for name, shapes in given.items() if len(shapes) == builds)
    cause = f"--shape is given twice for {repeated!r}." if repeated in named else too_many
    for name, shapes in given.items():
        if len(shapes) < builds and (len(shapes) > 1 or name not in named):
            raise InputError(
                f"{cause} For `build`, {repeated!r} has {builds} shapes and {name!r} has {len(shapes)}; "
                "give each as many, or one by its name."
            )
    each = [{name: shapes[at % len(shapes)] for name, shapes in given.items()} for at in range(builds)]
    raise SeveralShapes(f"{cause} Only `build` takes several shapes.", list(map(shape_options, each)))


def _file_shapes(declared: Mapping[str, DeclaredShape], path: Path, batch: int | None) -> dict[str, Shape]:
    from tvm_cutlass_eval.zoo.input_file import InputFile  # it imports PyTorch

    fixed = [size for size in next(iter(declared.values()))[:1] if isinstance(size, int)]
    shapes = InputFile(path, list(declared)).shapes(fixed[0] if fixed else batch)
    for name, shape in shapes.items():
        if len(shape) != len(declared[name]):
            raise InputError(
                f"{path} has {len(shape)} dimensions for input {name!r}, which has "
                f"{len(declared[name])}: {format_shape(declared[name])}."
            )
    return shapes


def _bind_symbols(declared: Mapping[str, DeclaredShape], given: Mapping[str, Shape]) -> dict[str, int]:
    symbols: dict[str, int] = {}
    for name, shape in given.items():
        for symbol, size in zip(declared[name], shape, strict=True):
            # Exporters write "" or "?" for unrelated dimensions that have no name.
            if isinstance(symbol, str) and symbol.strip("?") and symbols.setdefault(symbol, size) != size:
                raise InputError(f"--shape makes dimension {symbol!r} both {symbols[symbol]} and {size}.")
    return symbols


def _fill(name: str, shape: DeclaredShape, symbols: Mapping[str, int]) -> Shape:
    for axis, size in enumerate(shape):
        if isinstance(size, str) and (size not in symbols or (axis > 0 and not size.strip("?"))):
            raise InputError(
                f"Dimension {axis} ({size!r}) of input {name!r} is unknown. Give it with --shape "
                f"{name}:{format_shape(shape)}, with numbers in place of the names."
            )
    return tuple(symbols[size] if isinstance(size, str) else size for size in shape)


def _check_batch(resolved: Mapping[str, Shape], given: Mapping[str, Shape], batch: int | None) -> None:
    name, shape = next(iter(resolved.items()), ("", ()))
    if batch is None or not shape or shape[0] == batch:
        return
    if given:
        raise InputError(f"--batch {batch} contradicts the shape {format_shape(shape)} of input {name!r}.")
    raise InputError(
        f"Input {name!r} has the fixed shape {format_shape(shape)}, so --batch {batch} has nothing to fill. "
        "Leave --batch out, or export the model with a symbolic batch."
    )
