"""Builds one cell."""

import os
import time
import traceback
from multiprocessing.connection import Connection

from tvm_cutlass_eval.backends.protocol import Backend, Build
from tvm_cutlass_eval.bench.run.findings import BuildEnded
from tvm_cutlass_eval.bench.run.matrix import Cell, Method, Row
from tvm_cutlass_eval.bench.run.messages import Built, Done, Update
from tvm_cutlass_eval.errors import MissingRequirement
from tvm_cutlass_eval.records.outcome import failure_from
from tvm_cutlass_eval.zoo.model import Model


def serve_build(connection: Connection, row: Row, cell: Cell, method: Method) -> None:
    """The life of a builder process."""
    try:
        model = method.model_of(row)
        connection.send(Built(cell, build_cell(connection, cell, cell.backend.open(), model)))
    except Exception as error:
        report_failure(connection, [cell], error)
    connection.send(Done())


def build_cell(connection: Connection, cell: Cell, backend: Backend, model: Model) -> Build:
    if model.quantizes and not cell.backend.runs_8_bits:
        raise MissingRequirement("it runs no quantised model; compare it with the float one in --dtype fp16")
    if reason := backend.unavailable(model, cell.settings):
        raise MissingRequirement(reason)
    start = time.monotonic()
    build = backend.build(model, cell.settings)
    connection.send(Update({cell: BuildEnded(build.details, round(time.monotonic() - start, 1))}))
    return build


def report_failure(connection: Connection, cells: list[Cell], error: Exception) -> None:
    if os.environ.get("TVM_CUTLASS_EVAL_DEBUG"):
        traceback.print_exception(error)
    connection.send(Update({cell: failure_from(error) for cell in cells}))
