"""Turns what a user's code or file makes a library raise into a short message."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import torch

from tvm_cutlass_eval.errors import Error, InputError

_LONGEST_CAUSE = 300


def summarize(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:_LONGEST_CAUSE]}" if lines else type(error).__name__


class Unsupported(Exception):
    """A form of a known operator that cannot be imported. The importer adds which node has it."""


def pole_in_float64(pole: str, remedy: str = "cast it to float32 in the model") -> Unsupported:
    """For a function that is infinite at a number other than 0, which rounding its input can reach."""
    return Unsupported(
        f"its input is float64, which is computed in float32, where a value near {pole} would round to it "
        f"and give infinity; {remedy} if that precision is enough"
    )


@contextmanager
def blaming(what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what}: {summarize(error)}\n{remedy}".rstrip()) from error


@contextmanager
def quietly() -> Iterator[None]:
    """Before it raises, PyTorch logs a traceback, or prints the part of the graph that it had traced."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
