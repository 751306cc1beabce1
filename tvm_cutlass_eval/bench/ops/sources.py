"""The points of `ops --from`: the distinct workloads of a model or of a log."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from tvm_cutlass_eval.bench.ops.families import Operator
from tvm_cutlass_eval.bench.ops.points import Point, in_types, why_unfit
from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.plan import workload as w
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.tuning.autotvm_log import is_autotvm_log, read_autotvm_log
from tvm_cutlass_eval.tuning.log import describe_workload, read_log
from tvm_cutlass_eval.zoo.load import builtin_models, load_model
from tvm_cutlass_eval.zoo.model import ModelRequest

_LOG_SUFFIXES = (".log", ".jsonl", ".json", ".txt", ".xz")
_OPS = {"depthwise_conv2d": "depthwise", "matmul": "linear", "batch_matmul": "linear", "pool2d": "max_pool2d"}


def is_log(source: str) -> bool:
    path = Path(source).expanduser()
    return path.suffix.lower() in _LOG_SUFFIXES or (
        not path.suffix and source not in builtin_models() and path.is_file()
    )


def source_points(
    request: ModelRequest, ops: Collection[str], dtype: str | None, settings: Settings
) -> tuple[list[Point], Counter[str]]:
    """The points of those `ops`, and a count of what cannot run. Without `dtype`, each keeps its own."""
    workloads, left_out = _workloads(request, settings)
    found: dict[Operator, tuple[str, str]] = {}
    for workload in dict.fromkeys(_unpaired(workloads)):
        op = _OPS.get(workload.op, workload.op)
        if not isinstance(workload, Operator) or (
            isinstance(workload, w.Pool2d) and not _is_max_pool(workload)
        ):
            left_out[workload.op] += 1
        elif op in ops:
            operator = in_types(workload, dtype, settings.accumulate)
            if fault := why_unfit(operator):
                left_out[f"{op} ({fault})"] += 1
            else:
                found[operator] = describe_workload(operator), op
    if not found:
        only = f", only {describe_counts(left_out)}" if left_out else ""
        raise InputError(f"{request.source} has no workload of {', '.join(ops)} that can run{only}")
    points = [
        Point(name, operator, op, "workload", f"#{number}")
        for number, (operator, (name, op)) in enumerate(found.items(), 1)
    ]
    return points, left_out


def describe_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} × {name}" for name, count in counts.items())


def _workloads(request: ModelRequest, settings: Settings) -> tuple[list[w.Workload], Counter[str]]:
    if is_log(request.source):
        if request.batch or request.shapes:
            raise InputError("a log has its own sizes; leave out --batch and --shape")
        path = Path(request.source).expanduser()
        if is_autotvm_log(path):
            return read_autotvm_log(path)
        return [record.workload for record in read_log(path)], Counter()
    model = load_model(request)

    from tvm_cutlass_eval import compiler

    plan = compiler.plan(model.to_relax(), settings)
    return [launch.workload for launch in plan.launches], Counter()


def _unpaired(workloads: Iterable[w.Workload]) -> Iterator[w.Workload]:
    for workload in workloads:
        if isinstance(workload, w.Pair):
            yield from workload.members
        else:
            layer = workload.layer if isinstance(workload, w.NormedMatmul) else workload
            yield layer.unrotated if isinstance(layer, w.RotaryMatmul) else layer


def _is_max_pool(pool: w.Pool2d) -> bool:
    """One that PyTorch and cuDNN can state too: padded evenly, and with no window that overhangs."""
    sides = zip(pool.size, pool.padding, pool.kernel, pool.stride, strict=False)
    whole_windows = tuple((size + 2 * pad - taps) // max(1, step) + 1 for size, pad, taps, step in sides)
    return pool.mode == "max" and pool.padding[:2] == pool.padding[2:] and pool.out_size == whole_windows
