"""A k x k convolution with one or two 1x1 convolutions after it (hopper/bottleneck.cu)."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tvm_cutlass_eval.ir.dtypes import element_bytes
from tvm_cutlass_eval.kernels.binding import (
    ceil_div,
    constant,
    epilogue_arguments,
    is_pointwise,
    kernel_call,
    output_pixels,
    padded,
    round_up,
)
from tvm_cutlass_eval.kernels.call import Address, Kernel, KernelCall
from tvm_cutlass_eval.kernels.family import HOPPER, Family
from tvm_cutlass_eval.kernels.hardware import FLOAT_BYTES, K_BLOCK_BYTES, WARPGROUP_THREADS, WGMMA_M
from tvm_cutlass_eval.kernels.hopper import conv as hopper_conv
from tvm_cutlass_eval.kernels.hopper.choices import Tile, patch_widths
from tvm_cutlass_eval.kernels.hopper.layout import (
    BUDGETS_KIB,
    PRODUCER_THREADS,
    Cover,
    Stages,
    blocks_per_sm,
    cover,
    stages,
)
from tvm_cutlass_eval.kernels.hopper.pair import LEAST_PAIRED_BYTES, LEAST_WIDENING
from tvm_cutlass_eval.kernels.hopper.weights import SLAB, as_stages, for_fragments
from tvm_cutlass_eval.kernels.jit.headers import ACTIVATION_CODES
from tvm_cutlass_eval.kernels.quantized import compiled_epilogue
from tvm_cutlass_eval.plan.pairs import members
from tvm_cutlass_eval.plan.plan import Launch
from tvm_cutlass_eval.plan.workload import ALIGNMENT, Conv2d, Pair
from tvm_cutlass_eval.target import Target

_MOST_NARROW, _MOST_WIDE, _MOST_LAST_TILES = 192, 1024, 2
_RESIDUAL_SLABS = (2, 4)  # how far ahead to fetch
_HELD_STAGES = 3  # of weights, beside the last convolution's: one in use, and two on their way
# A thread's registers, by the warpgroups of a block and the blocks of an SM.
_REGISTERS = {(1, 1): 255, (1, 2): 168, (2, 1): 232, (3, 1): 160}
_OTHER_REGISTERS = 40
_LEAST_TILES = 96  # of 64 pixels. With fewer, separate kernels reach more SMs by splitting the channels

# The cost model, in cycles. It serves only to rank kernels.
_OUTPUTS_A_CYCLE = 32  # of one K block, on the tensor cores
_SLAB_LATENCY, _TILE_LATENCY, _REFILL_LATENCY = 450, 700, 1150
_L2_BYTES_A_CYCLE, _TENSOR_BYTES_A_CYCLE = 70, 20
_UNHIDDEN_SHARE = 0.3


class _Chain(NamedTuple):
    first: Conv2d
    wide: Conv2d
    last: Conv2d | None
    keeps_first: bool

    @staticmethod
    def of(pair: Pair) -> "_Chain":
        first, wide, *last = (each for each in pair.members if isinstance(each, Conv2d))
        return _Chain(first, wide, last[0] if last else None, pair.keeps_first and not last)

    @property
    def tile_n(self) -> int:
        return round_up(self.first.out_channels, SLAB)

    @property
    def slabs(self) -> int:
        return ceil_div(self.wide.out_channels, SLAB)

    @property
    def last_tiles(self) -> int:
        return ceil_div(self.last.out_channels, self.tile_n) if self.last else 0

    @property
    def later_blocks(self) -> int:
        """The stages of weights that follow the first convolution's."""
        return self.slabs * (1 + self.last_tiles)

    @property
    def bias_bytes(self) -> int:
        return FLOAT_BYTES * (self.slabs * SLAB + self.last_tiles * self.tile_n)

    @property
    def registers(self) -> int:
        narrow, slab, last = self.tile_n // 4, SLAB // 2 + SLAB // 4, self.last_tiles * self.tile_n // 2
        return max(3 * narrow, narrow + slab + last) + _OTHER_REGISTERS

    def layout(self, kernel: Kernel, target: Target) -> tuple[Cover, Stages] | None:
        tile_m = WGMMA_M * kernel["warpgroups"]
        conv = replace(self.first, epilogue=replace(self.first.epilogue, steps=()))
        if (plan := cover(conv, tile_m, self.tile_n, kernel["patch"])) is None:
            return None
        own_bytes = self.bias_bytes + kernel["residual_slabs"] * tile_m * K_BLOCK_BYTES
        rings = stages(conv, plan, self.as_conv_kernel(kernel), target, self.later_blocks, own_bytes)
        if rings and (rings.weights_resident or rings.b_stages >= _HELD_STAGES + self.last_tiles):
            return plan, rings
        return None

    def as_conv_kernel(self, kernel: Kernel) -> Kernel:
        tile = {"tile_m": WGMMA_M * kernel["warpgroups"], "tile_n": self.tile_n, "teams": 1, "split": 1}
        return Kernel.of(kernel.family, **dict(kernel.parameters), **tile)


def _accepts(pair: Pair) -> bool:
    convs = [each for each in pair.members if isinstance(each, Conv2d)]
    if pair.is_quantized or pair.dtype == "float32" or len(convs) != len(pair.members) or len(convs) > 3:
        return False
    first, wide, last, keeps_first = chain = _Chain.of(pair)
    takes_last = last is None or (
        isinstance(pair.first, Pair)
        and pair.keeps_first
        and not (pair.first.keeps_first or last.epilogue.residual or wide.out_channels % SLAB)
        and chain.last_tiles <= _MOST_LAST_TILES
    )
    return (
        all(conv.groups == 1 and conv.accumulate == "float32" and not conv.run_time_weights for conv in convs)
        and all(is_pointwise(conv) for conv in convs[1:])
        and not (is_pointwise(first) or first.slices)
        and (keeps_first or not first.epilogue.residual)
        and first.out_channels % ALIGNMENT == 0
        and first.out_channels <= _MOST_NARROW
        and wide.out_channels <= _MOST_WIDE
        and takes_last
        and (last is not None or not pair.is_subsampled)
    )


def _is_worthwhile(pair: Pair) -> bool:
    """Its tail is slow for one warpgroup, so it pays where memory is the limit, or the first's im2col."""
    first, wide, *_ = chain = _Chain.of(pair)
    if chain.registers > _REGISTERS[2, 1] or output_pixels(first) < _LEAST_TILES * WGMMA_M:
        return False
    is_past_l2 = output_pixels(wide) * wide.out_channels * element_bytes(pair.dtype) >= LEAST_PAIRED_BYTES
    is_strided = first.stride != (1, 1) and not (wide.epilogue.residual or chain.last)
    return is_strided or (is_past_l2 and wide.out_channels >= LEAST_WIDENING * first.out_channels)


def candidates(pair: Pair, target: Target) -> list[Kernel]:
    chain, costs, seen = _Chain.of(pair), {}, set()
    for (warpgroups, blocks), registers in _REGISTERS.items():
        if registers < chain.registers:
            continue
        tile = Tile(WGMMA_M * warpgroups, chain.tile_n, warpgroups)
        for budget in (each for each in BUDGETS_KIB if blocks_per_sm(each) == blocks):
            for patch in (0, *patch_widths(chain.first, tile)):
                for slabs in _RESIDUAL_SLABS if chain.wide.epilogue.residual else (0,):
                    kernel = Kernel.of(
                        FAMILY.name,
                        warpgroups=warpgroups,
                        patch=patch,
                        residual_slabs=slabs,
                        shared_kib=budget,
                    )
                    if (layout := chain.layout(kernel, target)) and layout not in seen:
                        seen.add(layout)
                        costs[kernel] = _cycles(chain, kernel, *layout, target)
    return sorted(costs, key=costs.__getitem__)


def _cycles(chain: _Chain, kernel: Kernel, plan: Cover, rings: Stages, target: Target) -> float:
    """A rough count for the busiest SM."""
    warpgroups, blocks = kernel["warpgroups"], plan.fetches * plan.blocks_per_fetch + chain.later_blocks
    block_tiles, sm_tiles = ceil_div(plan.m_tiles, rings.grid[2]), ceil_div(plan.m_tiles, target.sm_count)
    multiply = blocks * WGMMA_M * chain.tile_n / _OUTPUTS_A_CYCLE
    weight_bytes = blocks * chain.tile_n * K_BLOCK_BYTES / (block_tiles if rings.weights_resident else 1)
    wide_bytes = (1 + bool(kernel["residual_slabs"])) * chain.slabs * WGMMA_M * warpgroups * K_BLOCK_BYTES
    memory = (
        weight_bytes + plan.fetches * plan.stage_bytes
    ) / _L2_BYTES_A_CYCLE + wide_bytes / _TENSOR_BYTES_A_CYCLE
    laps = 0 if rings.weights_resident else blocks / (rings.b_stages - 1)
    waits = chain.slabs * _SLAB_LATENCY * (1 + 1 / max(1, kernel["residual_slabs"])) + _TILE_LATENCY
    one_block = block_tiles * (max(multiply, laps * _REFILL_LATENCY) + waits)
    bounds = (one_block, sm_tiles * warpgroups * multiply, sm_tiles * memory)
    return max(bounds) + _UNHIDDEN_SHARE * (sum(bounds) - max(bounds))


def bind(pair: Pair, launch: Launch, kernel: Kernel, target: Target) -> tuple[KernelCall, ...]:
    chain, (opening, widening, *closing) = _Chain.of(pair), members(launch)
    layout = chain.layout(kernel, target)
    assert layout is not None
    (plan, rings), warpgroups = layout, kernel["warpgroups"]
    arguments, defines = hopper_conv.operands(chain.first, opening, chain.as_conv_kernel(kernel), plan, rings)
    matrix = hopper_conv.weight_matrix(
        chain.first, opening["weight"], chain.tile_n, plan.fetches_per_tap, plan.steps_per_tap
    )
    first_stages = as_stages(padded(matrix, (chain.tile_n, matrix.shape[1])), chain.tile_n)[0]
    weights = np.concatenate([first_stages, _later_stages(chain, widening, closing)])
    arguments |= {
        "weights": {"data": constant(weights), "rows": chain.tile_n},
        "wide": _pointwise(chain.wide, widening, chain.slabs * SLAB),
        "slabs": chain.slabs,
        "later_blocks": chain.later_blocks,
        "later_bias_offset": rings.control_offset - chain.bias_bytes,
    }
    if not chain.keeps_first:
        del arguments["output"]
    if chain.last:
        arguments["last"] = _pointwise(chain.last, closing[0], chain.last_tiles * chain.tile_n)
    if pair.is_subsampled:
        kept, sizes = launch.outputs[1], {"size": chain.wide.out_size, "stride": pair.kept_stride}
        arguments["wide"] |= {"output": Address.of(kept), "pitch": kept.pitch}
        arguments["wide_subsampling"] = {**sizes, "out_size": pair.outputs[1].shape[1:3]}
    defines |= {
        "SUBSAMPLES": pair.is_subsampled,
        "MIN_BLOCKS": blocks_per_sm(kernel["shared_kib"]),
        "STEPS": compiled_epilogue(arguments["epilogue"], None),
        "WIDE_STEPS": compiled_epilogue(arguments["wide"]["epilogue"], None),
        "LAST_ACTIVATION": ACTIVATION_CODES[chain.last.epilogue.activation if chain.last else None],
        "KEEPS_FIRST": chain.keeps_first,
        "LAST_TILES": chain.last_tiles,
        "RESIDUAL_SLABS": kernel["residual_slabs"],
    }
    block = (WARPGROUP_THREADS * warpgroups + (WARPGROUP_THREADS if warpgroups > 1 else PRODUCER_THREADS),)
    shape = rings.grid, block, rings.shared_bytes
    return (kernel_call("hopper/bottleneck.cu", pair.dtype, target, defines, arguments, *shape),)


def _pointwise(conv: Conv2d, launch: Launch, padded_channels: int) -> dict[str, Any]:
    """The `Pointwise` struct."""
    return {
        "output": Address.of(launch["y"]),
        "epilogue": epilogue_arguments(conv.epilogue, launch, padded_channels),
        "pitch": launch["y"].pitch,
        "channels": conv.out_channels,
    }


def _later_stages(chain: _Chain, widening: Launch, closing: list[Launch]) -> np.ndarray:
    """For each slab, its own weights and then the last convolution's."""
    wide = for_fragments(widening["weight"].constant(), chain.slabs * SLAB)
    lasts = (for_fragments(each["weight"].constant(), chain.last_tiles * chain.tile_n) for each in closing)
    parts = [as_stages(wide, SLAB).reshape(chain.slabs, 1, -1)]
    parts += [as_stages(each, chain.tile_n).swapaxes(0, 1) for each in lasts]
    return np.concatenate(parts, axis=1).reshape(chain.later_blocks, -1)


FAMILY = Family(
    name="hopper_bottleneck",
    provider="cutlass",
    capabilities=(HOPPER,),
    workloads=(Pair,),
    accepts=_accepts,
    is_worthwhile=_is_worthwhile,
    candidates=candidates,
    bind=bind,
    run_time=("patch",),
    reversible=True,
)
