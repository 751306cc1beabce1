"""Where each buffer of a plan lies on the GPU, and the order of its steps across lanes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm_cutlass_eval.errors import BuildError
from tvm_cutlass_eval.ir.sizes import larger
from tvm_cutlass_eval.kernels.call import Address, Call, HostCall
from tvm_cutlass_eval.plan.plan import Buffer, Plan

ALIGNMENT = 256
SCRATCH, FIRST_TENSOR = 0, 1

Calls = Sequence[Sequence[Call]]  # one sequence for each launch of a plan


class MemoryLayout:
    """Memory is in regions: the scratch memory, each input and output, then each constant."""

    def __init__(self, plan: Plan, calls: Calls) -> None:
        self.tensors = [view.buffer for view in (*plan.inputs, *plan.outputs)]
        self.constants: list[Buffer] = []
        self.scratch_bytes = aligned(plan.arena_bytes)
        self._places = {buffer: (SCRATCH, offset) for buffer, offset in plan.offsets.items()}
        self._places |= {buffer: (FIRST_TENSOR + index, 0) for index, buffer in enumerate(self.tensors)}
        operands = {view.buffer for launch in plan.launches for view in (*launch.inputs, *launch.outputs)}
        workspaces: dict[int, list[list[Buffer]]] = defaultdict(list)  # by lane and launch
        for launch, group in zip(plan.launches, calls, strict=True):
            own = []
            for buffer in dict.fromkeys(address.buffer for call in group for address in addresses(call)):
                if buffer.kind == "scratch" and buffer not in operands:
                    own.append(buffer)
                elif buffer not in self._places:
                    self._add(buffer)
            if own:
                workspaces[launch.lane].append(own)
        for of_lane in workspaces.values():
            self._add_workspaces(of_lane)

    def place(self, address: Address) -> tuple[int, int]:
        """The region, and the offset in bytes."""
        region, offset = self._places[address.buffer]
        return region, offset + address.offset

    def _add(self, buffer: Buffer) -> None:
        if buffer.kind == "constant":
            self._places[buffer] = (FIRST_TENSOR + len(self.tensors) + len(self.constants), 0)
            self.constants.append(buffer)
        elif buffer.kind == "scratch":
            self._places[buffer] = (SCRATCH, self.scratch_bytes)
            self.scratch_bytes += aligned(buffer.nbytes)
        else:
            raise BuildError(f"a call uses an {buffer.kind} that is not one of the plan's")

    def _add_workspaces(self, of_lane: Sequence[Sequence[Buffer]]) -> None:
        """A workspace lasts for one launch. Those of a lane run in turn, so they share one room."""
        start = self.scratch_bytes
        for of_launch in of_lane:
            end = start
            for buffer in of_launch:
                self._places[buffer] = (SCRATCH, end)
                end += aligned(buffer.nbytes)
            self.scratch_bytes = larger(self.scratch_bytes, end)


@dataclass(frozen=True)
class RecordEvent:
    event: int


@dataclass(frozen=True)
class WaitEvent:
    event: int


@dataclass(frozen=True)
class TapeStep:
    lane: int
    label: str  # how an error names it
    action: Call | RecordEvent | WaitEvent


def steps(plan: Plan, calls: Calls) -> Iterator[TapeStep]:
    """Lane 0 is the caller's stream. The others fork from it first and join it last, as a capture demands."""
    side_lanes = sorted({launch.lane for launch in plan.launches} - {0})
    awaited = sorted({index for launch in plan.launches for index in launch.waits})
    events = {index: 1 + number for number, index in enumerate(awaited)}
    if side_lanes:
        yield TapeStep(0, "fork", RecordEvent(0))
        yield from (TapeStep(lane, "fork", WaitEvent(0)) for lane in side_lanes)
    for index, (launch, group) in enumerate(zip(plan.launches, calls, strict=True)):
        label = f"launch {index} ({', '.join((launch.workload.op, *launch.layers[:1]))})"
        yield from (TapeStep(launch.lane, label, WaitEvent(events[earlier])) for earlier in launch.waits)
        yield from (TapeStep(launch.lane, label, call) for call in group)
        if index in events:
            yield TapeStep(launch.lane, label, RecordEvent(events[index]))
    for event, lane in enumerate(side_lanes, 1 + len(events)):
        yield TapeStep(lane, "join", RecordEvent(event))
        yield TapeStep(0, "join", WaitEvent(event))


def addresses(call: Call) -> list[Address]:
    if isinstance(call, HostCall):
        return list(call.addresses)
    return [address for _, address in call.pointers] + [tensor.base for _, tensor in call.tensor_maps]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
