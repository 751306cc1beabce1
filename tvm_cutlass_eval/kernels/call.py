"""A launch made concrete: which binary, on what grid, with which arguments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_cutlass_eval.ir.sizes import Size
from tvm_cutlass_eval.plan.plan import Buffer, View


@dataclass(frozen=True)
class Kernel:
    """One way to run a workload. Logs store this, so it names parameters and never a file."""

    family: str
    parameters: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(family: str, **parameters: int) -> Kernel:
        return Kernel(family, tuple(sorted(parameters.items())))

    def __getitem__(self, name: str) -> int:
        return dict(self.parameters)[name]

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.parameters)])

    def to_json(self) -> dict[str, Any]:
        return {"family": self.family, **dict(self.parameters)}


@dataclass(frozen=True)
class Binary:
    """One run of nvcc, as a value."""

    arch: str
    file: str = ""  # a source under kernels/ ...
    defines: tuple[tuple[str, str], ...] = ()
    text: str = ""  # ... or one that TVM generated
    for_host: bool = False  # a shared library that binding calls, and not a cubin


@dataclass(frozen=True)
class Address:
    buffer: Buffer
    offset: int = 0  # in bytes

    @staticmethod
    def of(view: View) -> Address:
        return Address(view.buffer, view.offset * np.dtype(view.dtype).itemsize)


@dataclass(frozen=True)
class TensorMap:
    """For cuTensorMapEncodeTiled or, with `corners`, cuTensorMapEncodeIm2col. Innermost axis first."""

    base: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, without the innermost
    box: tuple[int, ...]  # for im2col: channels and pixels
    steps: tuple[int, ...]
    swizzle: int  # in bytes
    corners: tuple[int, int, int, int] | None = None  # lower w, lower h, upper w, upper h


@dataclass(frozen=True)
class KernelCall:
    binary: Binary
    entry: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    arguments: bytes  # as the kernel receives them, with room left for the two below
    pointers: tuple[tuple[int, Address], ...] = ()  # by position in `arguments`
    tensor_maps: tuple[tuple[int, TensorMap], ...] = ()
    shared_bytes: int = 0
    cluster: int = 1  # blocks along x
    dependent: bool = False  # it waits for its predecessor itself, so it may start before that ends
    reversible: bool = False  # it has a `backwards` argument
    sizes: tuple[tuple[int, Size], ...] = ()  # the arguments that are known only at run time, by position


@dataclass(frozen=True)
class HostCall:
    """Work that a library enqueues: the TVM global function `name` gets the stream, then the addresses."""

    name: str
    addresses: tuple[Address, ...]


Call = KernelCall | HostCall
