"""Reads a suite from TOML. docs/suites.md describes the keys."""

import math
import os
import re
import tomllib
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvm_cutlass_eval.backends.registry import find_backend
from tvm_cutlass_eval.bench.suites.suite import TABLES, Matrix, Suite
from tvm_cutlass_eval.errors import InputError, unknown
from tvm_cutlass_eval.settings import MODEL_DTYPES
from tvm_cutlass_eval.zoo.load import LIBRARIES, builtin_models, canonical_name

VERSION = 1
SHIPPED = Path(__file__).parent
Parsers = dict[str, Callable[[Any], Any]]


def shipped_suites() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def find_suite(text: str) -> Suite:
    """A shipped suite's name, or a file."""
    if text.lower() in shipped_suites():
        return _SuiteReader(SHIPPED / f"{text.lower()}.toml").suite()
    path = Path(os.path.expanduser(text))
    if not path.suffix and not os.path.isfile(path):
        raise InputError(unknown("suite", text, [*shipped_suites(), "FILE.toml"]))
    return _SuiteReader(path).suite()


class _SuiteReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.text = path.read_text("utf-8-sig")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InputError(f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
        # Where the top of the file and each [[also]] begin.
        self.starts = [0, *(found.start() for found in re.finditer(r"(?im)^[ \t]*\[\[\s*also", self.text))]

    def suite(self) -> Suite:
        axes: Parsers = {
            "models": _list_of(self._model),
            "backends": _list_of(lambda value: find_backend(_text(value))),
            "dtypes": _list_of(_one_of("dtype", MODEL_DTYPES)),
            "batches": _list_of(_whole_number),
            "tags": _list_of(_text, may_be_empty=True),
            "notes": _list_of(_text, may_be_empty=True),
        }
        whole: Parsers = {
            "version": _version,
            "title": _text,
            "table": _one_of("table", TABLES),
            "baseline": lambda value: find_backend(_text(value)).name,
            "row_gib": _positive_number,
            "also": _tables,
        }
        top = self._section(0, self._document(), whole | axes)
        for key in ("models", "backends"):
            if key not in top:
                raise InputError(f'{self.path} has no {key}; add a line {key} = ["…"] above any [[also]]')
        first = Matrix(**{key: top[key] for key in axes if key in top})
        others = [
            replace(first, **self._section(index, table, axes))
            for index, table in enumerate(top.get("also", ()), 1)
        ]
        chosen = {key: top[key] for key in ("table", "baseline", "row_gib") if key in top}
        suite = Suite(self.path.stem, top.get("title", self.path.stem), (first, *others), **chosen)
        if suite.baseline not in [None, *(backend.name for backend in suite.values("backends"))]:
            raise InputError(f"{self._place(0, 'baseline')}: {suite.baseline} is not among the backends")
        return suite

    def _document(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except tomllib.TOMLDecodeError as error:
            cause, _, where = str(error).rpartition(" (at ")
            if line := re.match(r"line \d+", where):
                raise InputError(f"{self.path}, {line[0]}: this is not TOML ({cause})") from None
            last = self.text.rstrip().count("\n") + 1
            raise InputError(f"{self.path}, line {last}: the file is cut off ({cause})") from None
        except RecursionError:
            raise InputError(f"{self.path} nests its lists too deeply") from None

    def _section(self, index: int, table: dict[str, Any], parsers: Parsers) -> dict[str, Any]:
        values: dict[str, Any] = {}
        # The version goes first: a later one may have keys that this one does not know.
        for written in sorted(table, key=lambda key: key.lower() != "version"):
            key = written.strip().lower().replace("-", "_")
            try:
                if key not in parsers:
                    raise InputError(unknown("key in [[also]]" if index else "key", written, parsers))
                if key in values:
                    raise InputError(f"{key} is given twice; spell it one way")
                values[key] = parsers[key](table[written])
            except InputError as error:
                raise InputError(f"{self._place(index, written)}: {error}") from None
        return values

    def _place(self, index: int, key: str) -> str:
        pattern = re.compile(rf"""^[ \t\["']*{re.escape(key)}["' \t]*[=.\]]""", re.MULTILINE | re.IGNORECASE)
        found = pattern.search(self.text, self.starts[index] if index < len(self.starts) else 0)
        line = self.text.count("\n", 0, found.start()) + 1 if found else None
        return f"{self.path}, line {line}" if line else str(self.path)

    def _model(self, value: Any) -> str:
        """A file is looked for from the suite's own folder."""
        name = canonical_name(_text(value))
        if name in builtin_models() or name.partition(":")[0] in LIBRARIES:
            return name
        path = self.path.parent / os.path.expanduser(name)
        if not os.path.isfile(path):
            raise InputError(f"there is no file {path}")
        return str(path)


def _list_of(parse: Callable[[Any], Any], may_be_empty: bool = False) -> Callable[[Any], tuple[Any, ...]]:
    def parse_list(value: Any) -> tuple[Any, ...]:
        if value == [] and not may_be_empty:
            raise InputError("the list is empty")
        return tuple(dict.fromkeys(map(parse, value if isinstance(value, list) else [value])))

    return parse_list


def _one_of(kind: str, choices: Collection[str]) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if _text(value).lower() not in choices:
            raise InputError(unknown(kind, value, choices))
        return _text(value).lower()

    return parse


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{value!r:.40} should be text in quotes")
    return value.strip()


def _whole_number(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise InputError(f"{value!r:.40} should be a whole number of at least 1, without quotes")
    return value


def _positive_number(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise InputError(f"{value!r:.40} should be a number above 0, without quotes")
    return value


def _version(value: Any) -> int:
    if _whole_number(value) > VERSION:
        raise InputError(
            f"it has version {value}, and this release reads {VERSION}; upgrade tvm-cutlass-eval"
        )
    return value


def _tables(value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(table, dict) for table in value):
        raise InputError("write it as [[also]], with two brackets")
    return value
