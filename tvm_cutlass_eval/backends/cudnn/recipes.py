"""The ways to split a launch into one library call and, around it, launches of ours."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from tvm_cutlass_eval.backends.cudnn import graph, matmul
from tvm_cutlass_eval.backends.cudnn.library import Problem
from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.kernels.binding import padded, round_up
from tvm_cutlass_eval.kernels.call import Address, Call, HostCall
from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.plan import Buffer, Launch, View
from tvm_cutlass_eval.plan.workload import BatchMatmul, Conv2d, Copy, Elementwise, Epilogue, Matmul, Workload
from tvm_cutlass_eval.target import Target

Product = Conv2d | Matmul | BatchMatmul


@dataclass(frozen=True)
class Recipe:
    fused: bool  # the library does the epilogue and writes the output; else our Elementwise does both
    packed: bool  # we first copy the input, a slice of wider rows, into a dense tensor
    accumulate: str


@dataclass(frozen=True)
class Steps:
    before: tuple[Launch, ...]
    library: Launch
    after: tuple[Launch, ...]

    @property
    def problem(self) -> Problem:
        return Problem.of(self.library)

    def calls(self, function: str, workspace_bytes: int, target: Target) -> tuple[Call, ...]:
        workspace = Buffer("scratch", "uint8", max(1, workspace_bytes))
        operands = map(Address.of, (*self.library.inputs, *self.library.outputs))
        host = HostCall(function, (Address(workspace), *operands))
        return (*own_calls(self.before, target), host, *own_calls(self.after, target))


def own_calls(launches: tuple[Launch, ...], target: Target) -> list[Call]:
    bound = (catalogue.bind(each, catalogue.candidates(each, target)[0], target) for each in launches)
    return list(itertools.chain.from_iterable(bound))


def recipes(launch: Launch) -> list[Recipe]:
    """The plainest first. An Elementwise costs the same whatever it does, so all or nothing is fused."""
    product = launch.workload
    assert isinstance(product, Product)
    is_conv = isinstance(product, Conv2d)
    epilogue = _epilogue(product)
    can_fuse = (graph if is_conv else matmul).fuses(epilogue) and not _broadcasts(launch)
    # Many of cuDNN's engines take only dense tensors. cuBLASLt takes any pitch.
    can_split = bool(epilogue.steps) or (is_conv and launch.outputs[0].pitch != _width(product))
    if product.has_run_time_weights and epilogue.has_bias:  # our own epilogue takes only a constant
        can_split = False
    can_pack = is_conv and launch.inputs[0].pitch != launch.inputs[0].shape[-1]
    return [
        Recipe(fused, packed, accumulate)
        for accumulate in dict.fromkeys((product.accumulate, "float32"))
        for fused in [False] * can_split + [True] * can_fuse
        for packed in [False] + [True] * can_pack
    ]


def expand(launch: Launch, recipe: Recipe) -> Steps:
    product = launch.workload
    assert isinstance(product, Product)
    if isinstance(product, BatchMatmul):
        return Steps((), replace(launch, workload=replace(product, accumulate=recipe.accumulate)), ())

    def dense(shape: tuple[int, ...]) -> View:
        return View.dense(Buffer("scratch", product.dtype, math.prod(shape)), shape)

    (x, weight, *operands), (output,) = launch.inputs, launch.outputs
    width = _width(product)
    before, after = [], []
    if recipe.packed:
        before.append(_move(x, x := dense(x.shape)))
    if recipe.fused:
        y = _widened(output, width)
        if product.epilogue.has_bias:
            operands[0] = _padded_constant(operands[0], width)
        if product.epilogue.residual:
            operands[-1] = _widened(_rows(operands[-1]), width)
    else:
        y = dense((*output.shape[:-1], width))
        rows = _widened(y, output.shape[-1])
        if width != round_up(width):
            padded_rows = _widened(dense((*y.shape[:-1], round_up(width))), width)
            after.append(_move(y, rows := padded_rows))
        after.append(_elementwise(product.epilogue, rows, operands, output))
        operands = []
    epilogue = product.epilogue if recipe.fused else Epilogue()
    library = replace(product, epilogue=epilogue, accumulate=recipe.accumulate)
    if isinstance(library, Conv2d):
        library = replace(library, out_channels=width)
        weight = _padded_constant(weight, width)
    else:
        if not library.run_time_weights:
            weight = views.constant_rows(padded(weight.constant(), (width, library.k)))
        library = replace(library, n=width)
    return Steps(tuple(before), Launch(library, (x, weight, *operands), (y,)), tuple(after))


def _epilogue(workload: Workload) -> Epilogue:
    return getattr(workload, "epilogue", Epilogue())


def _broadcasts(launch: Launch) -> bool:
    """Whether the residual is anything but evenly spaced rows."""
    if not _epilogue(launch.workload).residual:
        return False
    residual = launch.inputs[-1]
    axes = views.runs(residual.shape[:-1], residual.strides[:-1])
    return len(axes) > 1 or any(stride == 0 for _, stride in axes)


def _width(product: Product) -> int:
    """The library's output channels. Zero filters fill the row's padding, for tensor cores' sake."""
    if product.has_run_time_weights:
        return product.output.shape[-1]
    if isinstance(product, Conv2d):
        return round_up(product.out_channels) if product.groups == 1 else product.out_channels
    return round_up(product.n)


def _widened(view: View, width: int) -> View:
    return replace(view, shape=(*view.shape[:-1], width))


def _rows(view: View) -> View:
    return View(view.buffer, view.offset, (math.prod(view.shape[:-1]), view.shape[-1]), (view.pitch, 1))


def _padded_constant(view: View, count: int) -> View:
    if view.buffer.kind != "constant":
        return view
    return View.of_constant(padded(view.constant(), (count, *view.shape[1:])))


def _move(source: View, destination: View) -> Launch:
    if source.shape[-1] == round_up(source.shape[-1]):
        return _elementwise(Epilogue(), source, [], destination)
    return Launch(Copy(dtype=source.dtype, shape=source.shape), (source,), (destination,))


def _elementwise(epilogue: Epilogue, x: View, operands: list[View], y: View) -> Launch:
    rows, channels = _rows(y).shape
    workload = Elementwise(dtype=y.dtype, rows=rows, channels=channels, epilogue=epilogue)
    return Launch(workload, (_rows(x), *operands), (_rows(y),))
