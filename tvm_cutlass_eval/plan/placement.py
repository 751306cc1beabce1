"""Chooses where values are written, so that concats and the graph's outputs need no copy.

It walks the graph backwards and offers each wanted place to the launch that could fill it. A place that no
launch takes is filled by a copy.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvm_cutlass_eval.ir.dtypes import element_bytes
from tvm_cutlass_eval.ir.graph import Graph, Node
from tvm_cutlass_eval.ir.operators import MOVES
from tvm_cutlass_eval.ir.sizes import is_symbolic
from tvm_cutlass_eval.plan import views
from tvm_cutlass_eval.plan.moves import column_range, concat_parts, concat_starts, moved_back
from tvm_cutlass_eval.plan.operator_group import OperatorGroup
from tvm_cutlass_eval.plan.plan import Buffer, View
from tvm_cutlass_eval.plan.workload import ALIGNMENT, Attention, Resize, alignment, padded_width

_LINE_BYTES = 128
_MOST_LINE_PADDING = 1 / 8  # of a row


def _in_whole_lines(node: Node) -> View | None:
    """Rows that each start a cache line, if that costs little. TMA is slower on those that straddle two."""
    if not node.shape or is_symbolic(node.shape) or node.shape[-1] % alignment(node.dtype):
        return None
    width = node.shape[-1]
    padding = -width % (_LINE_BYTES // element_bytes(node.dtype))
    if not 0 < padding <= _MOST_LINE_PADDING * width:
        return None
    return replace(views.new_dense((*node.shape[:-1], width + padding), node.dtype), shape=node.shape)


class Placement:
    def __init__(self, graph: Graph, steps: Mapping[Node, OperatorGroup], outputs: Sequence[View]) -> None:
        self._steps = steps
        self._places: dict[Node, View] = {}
        self._copy_targets: dict[Node, View] = {}
        self._row_ends: dict[Buffer, int] = {}  # the column at which a buffer's padding starts
        for node, view in zip(graph.outputs, outputs, strict=True):
            self._offer(node, view)
        for node in reversed(graph.link()):
            if node.op == "concat" and node not in steps:
                self._place_concat(node)

    def of(self, node: Node) -> View:
        """Where a step's result or a concat goes."""
        if node in self._places:
            return self._places[node]
        step = self._steps.get(node)
        is_dense = step is not None and isinstance(step.workload, Resize) and step.workload.channels_first
        return views.new_dense(node.shape, node.dtype) if is_dense else self._own_buffer(node)

    def copy_targets(self, node: Node) -> list[View]:
        """Where a reshape could go if it has to copy, best first. Any layout can be copied to the last."""
        offered = [self._copy_targets[node]] if node in self._copy_targets else []
        return [*offered, self._own_buffer(node), views.new_dense(node.shape, node.dtype)]

    def new_rows(self, shape: tuple[int, ...], dtype: str) -> View:
        view = views.new_rows(shape, dtype)
        self._row_ends[view.buffer] = shape[-1]
        return view

    def is_writable_as_rows(self, view: View) -> bool:
        """Rows of an unaligned width qualify only if what follows each of them is padding."""
        if views.as_rows(view) is None:
            return False
        width, end = view.shape[-1], self._row_ends.get(view.buffer)
        if width % alignment(view.dtype) == 0:
            return True
        if end is None:
            return False
        pitch = padded_width(end, view.dtype)
        outer = views.runs(view.shape[:-1], view.strides[:-1])
        return view.offset % pitch + width == end and all(stride % pitch == 0 for _, stride in outer)

    def _own_buffer(self, node: Node) -> View:
        """Padded rows, unless only TVM and reshapes read the value."""
        if self._is_ours(node) and all(map(self._is_ours, node.users)) and (lines := _in_whole_lines(node)):
            return lines
        if node.shape and (self._is_ours(node) or node.op == "concat" or any(map(self._is_ours, node.users))):
            return self.new_rows(node.shape, node.dtype)
        return views.new_dense(node.shape, node.dtype)

    def _is_ours(self, node: Node) -> bool:
        """Whether its kernel wants rows."""
        workload = self._steps[node].workload if node in self._steps else None
        return workload is not None and not workload.writes_any_view

    def _offer(self, node: Node, view: View) -> None:
        while node.op in MOVES and node not in self._steps:
            if node.op == "reshape":
                self._copy_targets.setdefault(node, view)
            source = moved_back(node, view)
            if source is None:
                return
            node, view = node.args[0], source
        if node not in self._places and self._accepts(node, view):
            self._places[node] = view

    def _accepts(self, node: Node, view: View) -> bool:
        if node not in self._steps:
            return node.op == "concat" and (self.is_writable_as_rows(view) or not self._wants_rows(node))
        workload = self._steps[node].workload
        if isinstance(workload, Resize) and workload.channels_first:
            return views.is_dense(view) and view.offset % ALIGNMENT == 0
        if isinstance(workload, Attention):
            tokens = views.reshaped(view, (*view.shape[:2], view.shape[2] * view.shape[3]))
            return tokens is not None and self.is_writable_as_rows(tokens)
        return not self._is_ours(node) or self.is_writable_as_rows(view)

    def _wants_rows(self, concat: Node) -> bool:
        """Whether one of our kernels could write its part in place, were the concat in padded rows."""
        parts = concat_parts(concat, self.new_rows(concat.shape, concat.dtype))
        return any(self._is_ours(part) and self._accepts(part, view) for part, view in parts)

    def _place_concat(self, concat: Node) -> None:
        if concat not in self._places:
            self._places[concat] = self._span_of_parts(concat) or self._room_for(concat)
        whole = self._places[concat]
        for part, view in concat_parts(concat, whole):
            self._offer(part, view)
        if (found := self._sliced_source(concat)) is not None:
            source, start = found
            if start >= 0 and start + source.shape[-1] <= concat.shape[-1]:
                self._offer(source, views.sliced(whole, len(whole.shape) - 1, start, source.shape[-1]))

    def _span_of_parts(self, concat: Node) -> View | None:
        """The parts' own places, if a later concat has put them side by side (DenseNet)."""
        first = self._places.get(concat.args[0])
        if first is None or first.shape[concat.attrs["axis"]] == 1:
            return None
        whole = replace(first, shape=concat.shape)
        adjacent = all(
            part in self._places and views.same_place(self._places[part], view)
            for part, view in concat_parts(concat, whole)
        )
        return whole if adjacent else None

    def _room_for(self, concat: Node) -> View:
        """A new buffer. If a part is a slice of a wider result, that result gets its place in it too."""
        found = self._sliced_source(concat)
        if found is None:
            return self._own_buffer(concat)
        source, start = found
        *outer, width = concat.shape
        left, right = min(start, 0), max(start + source.shape[-1], width)
        room = self.new_rows((*outer, right - left), concat.dtype)
        self._offer(source, views.sliced(room, len(outer), start - left, source.shape[-1]))
        return views.sliced(room, len(outer), -left, width)

    def _sliced_source(self, concat: Node) -> tuple[Node, int] | None:
        """A result of which a part is a slice, and its first column, counted from the concat's.

        Laid there, it puts the part in its place for free. Its other columns must be the neighbouring parts,
        lie outside the concat, or be dead before the parts that take their place are written (YOLO's C3).
        """
        multiple = alignment(concat.dtype)
        if concat.attrs["axis"] != concat.rank - 1 or any(arg.shape[-1] % multiple for arg in concat.args):
            return None
        parts = list(zip(concat.args, concat_starts(concat), strict=True))
        for part, column in parts:
            columns = None if part in self._steps else column_range(part)
            if columns is None:
                continue
            source, start = part.args[0], column - columns.start
            is_free = source in self._steps and source not in self._places
            is_aligned = start % multiple == 0 and source.shape[-1] % multiple == 0
            if (
                is_free
                and is_aligned
                and all(self._may_share(source, other, at - start) for other, at in parts)
            ):
                return source, start
        return None

    def _may_share(self, source: Node, part: Node, first: int) -> bool:
        """Whether `part` may lie over the columns of `source` from `first` on."""
        columns = range(first, first + part.shape[-1])
        if not _overlap(columns, range(source.shape[-1])):
            return True
        if part not in self._steps:
            return part.args[:1] == (source,) and column_range(part) == columns
        if part.index <= source.index:
            return False
        writer = self._steps[part]
        for user in source.users:
            kept = None if user in self._steps else column_range(user)
            if kept is None:
                last_reads = self._readers(user)
            elif _overlap(kept, columns):
                in_place = kept == columns and _reads_only_as_residual(writer, user)
                uses = (use for use in user.users if not (in_place and use in writer.nodes))
                last_reads = [index for use in uses for index in self._readers(use)]
            else:
                continue
            if any(index >= part.index for index in last_reads):
                return False
        return True

    def _readers(self, user: Node) -> list[int]:
        """When the memory that `user` takes as an operand is read, as places in the graph."""
        if user in self._steps:
            return [self._steps[user].result.index]
        # A move or a concat may copy where it stands, or pass the same memory on.
        return [user.index, *(index for use in user.users for index in self._readers(use))]


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _reads_only_as_residual(step: OperatorGroup, node: Node) -> bool:
    if step.workload is None or step.chain is None or step.chain.residual is not node:
        return False
    return sum(user in step.nodes for user in node.users) == 1
