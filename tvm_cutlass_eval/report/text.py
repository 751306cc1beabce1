"""Values as text, and tables of them."""

import re
from collections.abc import Sequence

from tvm_cutlass_eval.records.record import Record

Rows = Sequence[Sequence[str]]


def milliseconds(value: float | None) -> str:
    return "" if value is None else f"{value:.{3 if value < 10 else 2 if value < 100 else 1}f}"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}×"


def error(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"


def mebibytes(value: int | None) -> str:
    return "" if value is None else f"{value / 2**20:.0f}"


def count(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}"


def time_or_status(record: Record | None) -> str:
    if record is None:
        return ""
    return milliseconds(record.time_ms) or ("not timed" if record.status == "ok" else record.status)


def shape(sizes: Sequence[int]) -> str:
    return "×".join(map(str, sizes))


def shapes(record: Record) -> str:
    return ", ".join(map(shape, record.shapes.values()))


def math(records: Sequence[Record]) -> str:
    """Of one run. A quantised file has a type of its own, beside the build's."""
    dtype, found = records[0].dtype, (record.details.quantization for record in records)
    others = {each.dtype for each in found if each} - {dtype}
    return " and ".join([*sorted(others), "fp32 as TF32" if dtype == "fp32" else dtype])


def layers(names: Sequence[str]) -> str:
    return "".join(names[:1]) + f" (+{len(names) - 1})" * (len(names) > 1)


def printable(text: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def plain_table(header: Sequence[str], rows: Rows, left: Sequence[int] = (0,)) -> str:
    """Columns are aligned right, but for those numbered in `left`. Empty ones are left out."""
    lines = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = {
        i: max(len(line[i]) for line in lines) for i in range(len(header)) if any(row[i] for row in rows)
    }
    return "\n".join(
        "  ".join(
            line[i].ljust(width) if i in left else line[i].rjust(width) for i, width in widths.items()
        ).rstrip()
        for line in lines
    )


def escape(text: str) -> str:
    """Keeps text from acting as Markdown or HTML. An underscore inside a word is harmless."""
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", printable(text))


def markdown_table(header: Sequence[str], rows: Rows, left: int = 1, aligned: bool = False) -> str:
    """The first `left` columns are aligned left, if `aligned` in the source too. Every cell is escaped."""
    rule = ["---" if index < left else "--:" for index in range(len(header))]
    lines = [[escape(cell) for cell in header], rule, *([escape(cell) for cell in row] for row in rows)]
    if aligned:
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pads = [str.ljust if index < left else str.rjust for index in range(len(header))]
        lines = [[pads[i](cell, widths[i]) for i, cell in enumerate(line)] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
