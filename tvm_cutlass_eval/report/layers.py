"""The findings of `check --per-layer`."""

import math
import shlex

from tvm_cutlass_eval.records.layers import LayerTrace, TracedLaunch
from tvm_cutlass_eval.records.record import Record
from tvm_cutlass_eval.report import text
from tvm_cutlass_eval.settings import float_dtype

FAULTS = {
    "overflow": "It overflowed {dtype}: its values reach {largest}. Try {keep}--dtype bf16.",
    "weight overflow": "Its weights overflowed {dtype}. Try {keep}--dtype bf16.",
    "underflow": "It underflowed {dtype}: its values stay below {largest}. Try {keep}--dtype bf16.",
    "kernel": "Its result fits {dtype}, yet on its own inputs it is off by {local_error}: "
    "its kernel is at fault, or a value inside it overflowed.",
    "jump": "The error jumps there, from {input_error} in its inputs to {error}: "
    "it magnifies their rounding to {dtype}. Try {keep}--dtype fp32.",
    "drift": "It did not overflow {dtype}, and is right on its own inputs, "
    "but rounding errors have grown to {error}.",
    "crash": "It crashed: {reason}",
}


def describe_trace(trace: LayerTrace, record: Record) -> str:
    """Every launch up to the first that goes wrong, then what went wrong."""
    first = trace.first_fault
    rows = [
        [str(layer.index), layer.op, text.layers(layer.layers), *_figures(layer).values(), layer.fault]
        for layer in (trace.layers[: first.index + 1] if first else trace.layers)
    ]
    header = ["#", "op", "layer", "largest", "own error", "error so far", "fault"]
    blocks = [text.plain_table(header, rows, left=(1, 2, 6)), _conclusion(trace, record)]
    if trace.costs:
        costs = [[each.layer, text.error(each.cost)] for each in trace.costs]
        blocks += [
            text.plain_table(["layer", f"error against fp32, with it alone in {record.dtype}"], costs),
            "--keep-fp16 leaves the layers that it names unquantised.",
        ]
    return "\n\n".join(blocks)


def _figures(layer: TracedLaunch) -> dict[str, str]:
    return {key: text.error(getattr(layer, key)) for key in ("largest", "local_error", "error")}


def _conclusion(trace: LayerTrace, record: Record) -> str:
    dtype = float_dtype(record.dtype)
    if first := trace.first_fault:
        names = text.printable(",".join(trace.keep_fp32))
        fault = FAULTS[first.fault].format(
            dtype=dtype,
            reason=first.reason,
            keep=f"--keep-fp32 {shlex.quote(names)}, or " if names else "",
            input_error=text.error(first.input_error),
            **_figures(first),
        )
        return f"The first layer that goes wrong is {_name(first)}.\n{fault}"
    found = f"No launch goes wrong, and none overflowed {dtype}."
    if record.status in ("ok", "vacuous"):
        return found
    error = math.inf if trace.fp32_error is None else trace.fp32_error
    if math.isinf(error) or error > (record.tolerance or 0) > 0:
        return (
            f"{found} Computed in fp32, the plan is off too ({text.error(error)}), "
            "so the cause is the import, a pass or the rounding of the weights."
        )
    worst = max(trace.layers, key=lambda layer: (layer.error or 0) - (layer.input_error or 0))
    overlap = ", or the fault needs launches that overlap" if record.device == "cuda" else ""
    return (
        f"Nothing overflowed {dtype}. Rounding errors add up{overlap}.\nThe error grows most at "
        f"{_name(worst)}, from {text.error(worst.input_error)} to {text.error(worst.error)}."
    )


def _name(launch: TracedLaunch) -> str:
    name = ", ".join(launch.layers) or (
        f"the one after {', '.join(launch.follows)}" if launch.follows else "unnamed"
    )
    return f"{text.printable(name)} (launch {launch.index}, {launch.op})"
