"""A plan and its calls as data for the player: a table of 64-bit words."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm_cutlass_eval.errors import BuildError
from tvm_cutlass_eval.ir.dtypes import EIGHT_BITS, element_bytes
from tvm_cutlass_eval.ir.sizes import OPERATIONS, Size, hint
from tvm_cutlass_eval.kernels.call import Binary, HostCall, KernelCall, TensorMap
from tvm_cutlass_eval.link.layout import Calls, MemoryLayout, RecordEvent, TapeStep, WaitEvent, steps
from tvm_cutlass_eval.plan.plan import Plan

WORD_BYTES, INT_BYTES, TENSOR_MAP_BYTES = 8, 4, 128
_STEP_KINDS = {KernelCall: 0, HostCall: 1, RecordEvent: 2, WaitEvent: 3}
_TERMS = {name: code for code, name in enumerate(("number", "symbol", *OPERATIONS))}
# CUtensorMapDataType and CUtensorMapSwizzle. float32 goes as TFLOAT32, which is how tensor cores take it.
_MAP_TYPES = dict.fromkeys(EIGHT_BITS, 0) | {
    "int32": 3,
    "int64": 5,
    "float16": 6,
    "bfloat16": 9,
    "float32": 11,
}
_SWIZZLES = {0: 0, 16: 0, 32: 1, 64: 2, 128: 3}


class WordWriter:
    """Lists and byte strings start with their length."""

    def __init__(self) -> None:
        self.table = array("q")
        self.patches: list[tuple[int, int, Size]] = []  # the position and the bytes of each symbolic value

    def words(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, Size):
                self.patches.append((self.end, WORD_BYTES, value))
            self.table.append(hint(value))

    def sequence(self, values: Sequence[int]) -> None:
        self.words(len(values), *values)

    def string(self, value: bytes) -> None:
        self.words(len(value))
        self.table.frombytes(bytes(value) + bytes(-len(value) % WORD_BYTES))

    def rows(self, rows: Sequence[Sequence[int]]) -> None:
        self.words(len(rows), *(value for row in rows for value in row))

    @property
    def end(self) -> int:
        return WORD_BYTES * len(self.table)


def write_tape(
    plan: Plan,
    calls: Calls,
    layout: MemoryLayout,
    constants: Sequence[int],
    cubin_of: Callable[[Binary], tuple[int, bytes]],
) -> array[int]:
    """`constants` has the bundle's number for each of the layout's, and `cubin_of` a blob and its digest."""
    body = WordWriter()
    body.sequence([buffer.nbytes for buffer in layout.tensors])
    body.words(layout.scratch_bytes)
    body.sequence(constants)
    played = list(steps(plan, calls))
    events = [step.action.event for step in played if isinstance(step.action, RecordEvent)]
    body.words(1 + max((step.lane for step in played), default=0), 1 + max(events, default=-1), len(played))
    for step in played:
        _write_step(body, step, layout, cubin_of)

    whole, formulas = WordWriter(), _Formulas(list(plan.symbols))
    patches = [(position, size, formulas.term(value)) for position, size, value in body.patches]
    for rows in (list(plan.symbols.values()), list(formulas.terms), patches):
        whole.rows(rows)
    whole.words(len(body.table))
    return whole.table + body.table


def _write_step(
    body: WordWriter, step: TapeStep, layout: MemoryLayout, cubin_of: Callable[[Binary], tuple[int, bytes]]
) -> None:
    call = step.action
    body.words(_STEP_KINDS[type(call)], step.lane)
    body.string(step.label.encode(errors="replace"))
    if isinstance(call, KernelCall):
        _check_positions(step.label, call)
        blob, digest = cubin_of(call.binary)
        body.words(blob)
        body.string(digest)
        _write_kernel(body, call, layout)
    elif isinstance(call, HostCall):
        body.string(call.name.encode())
        body.rows([layout.place(address) for address in call.addresses])
    else:
        body.words(call.event)


def _write_kernel(body: WordWriter, call: KernelCall, layout: MemoryLayout) -> None:
    body.string(call.entry.encode())
    body.words(*call.grid, *call.block, call.shared_bytes, call.cluster, call.dependent)
    body.patches += [(body.end + WORD_BYTES + position, INT_BYTES, size) for position, size in call.sizes]
    body.string(call.arguments)
    body.rows([(position, *layout.place(address)) for position, address in call.pointers])
    body.words(len(call.tensor_maps))
    for position, tensor in call.tensor_maps:
        body.words(position, *layout.place(tensor.base))
        body.words(_MAP_TYPES[tensor.base.buffer.dtype], _SWIZZLES[tensor.swizzle], _span_bytes(tensor))
        for values in (tensor.shape, tensor.strides, tensor.box, tensor.steps, tensor.corners or ()):
            body.sequence(values)


class _Formulas:
    """Numbers each distinct term, after its operands."""

    def __init__(self, symbols: list[int]) -> None:
        self._symbols = symbols
        self.terms: dict[tuple[int, int, int], int] = {}
        self._seen: dict[int, int] = {}  # by identity: sizes share their operands, many levels deep

    def term(self, size: Any) -> int:
        if not isinstance(size, Size):
            return self._add("number", size)
        if id(size) not in self._seen:
            self._seen[id(size)] = (
                self._product(size)
                if size.primes
                else self._add(size.operation, *map(self.term, size.operands))
            )
        return self._seen[id(size)]

    def _product(self, size: Size) -> int:
        term = self._add("number", size.coefficient)
        for prime in size.primes:
            term = self._add("multiply", term, self._add("symbol", self._symbols.index(prime)))
        return term

    def _add(self, kind: str, a: int, b: int = 0) -> int:
        return self.terms.setdefault((_TERMS[kind], a, b), len(self.terms))


def _span_bytes(tensor: TensorMap) -> int:
    outer = sum((size - 1) * stride for size, stride in zip(tensor.shape[1:], tensor.strides, strict=True))
    return outer + tensor.shape[0] * element_bytes(tensor.base.buffer.dtype)


def _check_positions(label: str, call: KernelCall) -> None:
    """The player trusts the tape, so a patch that would land outside the arguments stops here."""
    patches: Iterable[tuple[int, int]] = (
        *((position, WORD_BYTES) for position, _ in call.pointers),
        *((position, TENSOR_MAP_BYTES) for position, _ in call.tensor_maps),
    )
    for position, size in patches:
        if not 0 <= position <= len(call.arguments) - size:
            raise BuildError(
                f"{label}: byte {position} is outside its {len(call.arguments)} bytes of arguments"
            )
