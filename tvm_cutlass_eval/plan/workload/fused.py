"""The workloads that stand for several operators."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tvm_cutlass_eval.plan.workload.base import Layout, Operand, Workload, variant


@dataclass(frozen=True, kw_only=True)
class Pair(Workload):
    """`second` reads the result of `first`, rounded to the dtype. It is stored only if it is kept.

    `first` may be a pair itself.
    """

    tag = "pair"
    first: Workload
    second: Workload
    keeps_first: bool = False
    kept_stride: tuple[int, int] = variant((1, 1))  # between the pixels that are kept, of an image

    @property
    def is_subsampled(self) -> bool:
        return self.kept_stride != (1, 1)

    @property
    def members(self) -> tuple[Workload, ...]:
        return (*(self.first.members if isinstance(self.first, Pair) else (self.first,)), self.second)

    @property
    def is_quantized(self) -> bool:
        return self.first.is_quantized or self.second.is_quantized

    @property
    def keeps_any(self) -> bool:
        return self.keeps_first or (isinstance(self.first, Pair) and self.first.keeps_any)

    @property
    def op(self) -> str:
        """A step that only moves data does not give the pair its name."""
        return self.first.op if self.first.flops else self.second.op

    @property
    def flops(self) -> int:
        return self.first.flops + self.second.flops

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (*_of("first", self.first.inputs), *_of("second", self.second.inputs[1:]))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        kept, *others = _of("first", self.first.outputs)
        if self.is_subsampled:
            (batch, height, width, channels), (down, across) = kept.shape, self.kept_stride
            kept = replace(kept, shape=(batch, -(-height // down), -(-width // across), channels))
        return (*_of("second", self.second.outputs), *(kept, *others) * self.keeps_first)

    @property
    def epilogue_steps(self) -> tuple[str, ...]:
        other = self.second.op if self.first.flops else self.first.op
        return (*self.first.epilogue_steps, other, *self.second.epilogue_steps)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"first": self.first.to_json(), "second": self.second.to_json()}


@dataclass(frozen=True, kw_only=True)
class NormedMatmul(Workload):
    """A matmul, gated and rotary too, that takes its share of the norms beside it. See plan/norms.py."""

    tag = "normed_matmul"
    layer: Workload
    normalizes: str = ""  # its operand that comes with moments: "x" or "residual"
    centered: bool = True
    epsilon: float = 0.0
    keeps_moments: bool = False  # of its result
    scales: bool = False  # its result by the next norm's gamma, after the moments are taken

    @property
    def op(self) -> str:
        return self.layer.op

    @property
    def flops(self) -> int:
        return self.layer.flops

    @property
    def epilogue_steps(self) -> tuple[str, ...]:
        before = (f"norm of {self.normalizes}",) * bool(self.normalizes)
        return (*before, *self.layer.epilogue_steps, *("moments",) * self.keeps_moments)

    @property
    def normalized_width(self) -> int:
        return (self.layer.inputs[0] if self.normalizes == "x" else self.layer.output).shape[-1]

    @property
    def inputs(self) -> tuple[Operand, ...]:
        columns = self.layer.inputs[1].shape[:1]
        response = Operand("mean_response", columns, "float32", is_constant=True)
        norm = (self._moments("moments", self.normalized_width), response) if self.normalizes else ()
        return (*self.layer.inputs, *norm, *(self._weight("gamma", *columns),) * self.scales)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        y = self.layer.output
        return (y, self._moments("y_moments", y.shape[-1])) if self.keeps_moments else (y,)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"layer": self.layer.to_json()}

    def _moments(self, name: str, width: int) -> Operand:
        """A sum and a sum of squares for each run of columns."""
        return Operand(name, (self.layer.output.shape[0], 2 * width // moment_columns(width)), "float32")


def moment_columns(width: int) -> int:
    """A kernel's tile holds whole runs, and a row must."""
    return 128 if width % 96 else 96


@dataclass(frozen=True, kw_only=True)
class Generated(Workload):
    """Operators left to TVM. Its operands are the function's parameters and results."""

    tag = "generated"
    operators: tuple[str, ...]
    function: Any  # a relax.Function of one dataflow block. Constants other than scalars are parameters
    product_flops: int = 0  # of its convolution, matmul or einsum

    @property
    def op(self) -> str:
        return "_".join(self.operators[:4])

    @property
    def flops(self) -> int:
        return self.product_flops

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return _strided("x", [parameter.ty for parameter in self.function.params])

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return _strided("y", self.function.ret_ty.fields)

    def to_json(self) -> dict[str, Any]:
        return {"op": self.tag, "dtype": self.dtype, "operators": self.operators}


def _of(half: str, operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
    return tuple(replace(operand, name=f"{half}.{operand.name}") for operand in operands)


def _strided(letter: str, types: Any) -> tuple[Operand, ...]:
    return tuple(
        Operand(f"{letter}{number}", tuple(map(int, each.shape)), str(each.dtype), Layout.STRIDED)
        for number, each in enumerate(types)
    )
