"""Which launches must follow which, because they touch the same memory and one of them writes it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_cutlass_eval.plan.plan import Buffer, Launch, View
from tvm_cutlass_eval.plan.workload import alignment


@dataclass(frozen=True)
class Footprint:
    """The elements of a buffer that a view touches."""

    start: int
    end: int
    axes: tuple[tuple[int, int], ...]  # size and positive stride, for the axes that move

    @staticmethod
    def of(view: View, written: bool) -> Footprint:
        axes = list(zip(view.shape, view.strides, strict=True))
        if written and _is_rows(view):
            axes[-1] = (view.padded_width, 1)
        start = view.offset + sum((size - 1) * stride for size, stride in axes if stride < 0)
        moving = tuple((size, abs(stride)) for size, stride in axes if size > 1 and stride != 0)
        return Footprint(start, start + 1 + sum((size - 1) * stride for size, stride in moving), moving)

    def may_overlap(self, other: Footprint) -> bool:
        """False only if the two are apart: as ranges, or as columns when the buffer is folded at a stride."""
        if self.end <= other.start or other.end <= self.start:
            return False
        for _, period in self.axes + other.axes:
            gap = (other.start - self.start) % period
            if self._width(period) <= gap and gap + other._width(period) <= period:
                return False
        return True

    def _width(self, period: int) -> int:
        return 1 + sum((size - 1) * stride for size, stride in self.axes if stride % period)


def _is_rows(view: View) -> bool:
    """Whether a kernel may take the view for rows, and so write their padding."""
    if not view.shape or (view.strides[-1] != 1 and view.shape[-1] > 1):
        return False
    outer = (stride for size, stride in zip(view.shape[:-1], view.strides[:-1], strict=True) if size > 1)
    return all(step % alignment(view.dtype) == 0 for step in (view.offset, *outer))


def dependencies(launches: Sequence[Launch]) -> list[set[int]]:
    """For each launch, earlier ones that must finish first. Some that these imply are left out."""
    writers: dict[Buffer, dict[Footprint, int]] = defaultdict(dict)
    readers: dict[Buffer, dict[Footprint, list[int]]] = defaultdict(dict)
    found = []
    for index, launch in enumerate(launches):
        reads = [(view.buffer, Footprint.of(view, written=False)) for view in launch.inputs]
        writes = [(view.buffer, Footprint.of(view, written=True)) for view in launch.outputs]
        earlier: set[int] = set()
        for buffer, footprint in reads + writes:
            earlier.update(last for other, last in writers[buffer].items() if footprint.may_overlap(other))
        for buffer, footprint in writes:
            for other, indices in readers[buffer].items():
                if footprint.may_overlap(other):
                    earlier.update(indices)
        found.append(earlier)
        for buffer, footprint in reads:
            readers[buffer].setdefault(footprint, []).append(index)
        for buffer, footprint in writes:
            writers[buffer][footprint] = index
            readers[buffer].pop(footprint, None)  # whoever follows this write follows those reads
    return found
