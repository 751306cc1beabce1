"""The cost model of the Hopper convolution. Its constants are fitted to an H100's times, to rank kernels."""

from tvm_cutlass_eval.ir.dtypes import element_bytes
from tvm_cutlass_eval.kernels.binding import ceil_div
from tvm_cutlass_eval.kernels.call import Kernel
from tvm_cutlass_eval.kernels.hardware import K_BLOCK_BYTES, WGMMA_M
from tvm_cutlass_eval.kernels.hopper.layout import Cover, Stages, blocks_per_sm
from tvm_cutlass_eval.plan.workload import Conv2d
from tvm_cutlass_eval.target import Target

# The rates of one SM.
_OUTPUTS_A_CYCLE = 32  # that the tensor cores take through one K block
_MULTIPLY_SCALE = 0.85  # of that time, or of a cycle for each row that a wgmma reads from shared memory
_LOAD_BYTES_A_CYCLE = 75
_STORE_BYTES_A_CYCLE = 27
_EXCHANGED_SUMS_A_CYCLE = 3.9

# Delays, in cycles.
_K_BLOCK_LATENCY = 220  # the least for one pass of the main loop
_REFILL_LATENCY = 1150  # for each lap of a ring, which waits for L2
_TILE_OVERHEAD = 300
_EXCHANGE_LATENCY = 2100  # of a split reduction
_LATE_START = 200  # of a block that shares its SM with none of its kind

# With a tensor in 8 bits, what one warpgroup's epilogue takes beside its stores, in cycles.
_CONVERSION_OVERHEAD = 600
_CONVERSION_CYCLES = 0.05  # for each output

_HELD_STAGES = 0.5  # a stage stays taken until the next one has begun
_PILE_UP_SHARE = 0.1  # of the time, lost when blocks that could each have an SM share one
_UNHIDDEN_SHARE = 0.22  # of the lesser bound, latency or throughput, that the greater does not hide
# A cluster must lie within one GPC, so one of more than two blocks leaves about one SM in 11 unused.
_SMALL_CLUSTER, _SMS_TO_ONE_UNUSED, _GPC_SMS = 2, 11, 16


def usable_sms(cluster: int, target: Target) -> int:
    if cluster <= _SMALL_CLUSTER:
        return target.sm_count
    in_whole_clusters = max(1, target.sm_count // _GPC_SMS) * (_GPC_SMS - _GPC_SMS % cluster)
    return min(in_whole_clusters, target.sm_count - ceil_div(target.sm_count, _SMS_TO_ONE_UNUSED))


def cycles(conv: Conv2d, kernel: Kernel, plan: Cover, layout: Stages, target: Target) -> float:
    """A rough count for the busiest SM."""
    tile_m, tile_n = kernel["tile_m"], kernel["tile_n"]
    split, n_tiles, sharers = layout.grid
    fetches, block_tiles = ceil_div(plan.fetches, split), ceil_div(plan.m_tiles, sharers)
    k_blocks = fetches * plan.blocks_per_fetch
    sm_blocks = ceil_div(split * n_tiles * sharers, usable_sms(split, target))
    sm_tiles = sm_blocks if split > 1 else max(block_tiles, ceil_div(plan.m_tiles * n_tiles, target.sm_count))

    # For one tile. A narrow tile is bound by shared memory, and not by the tensor cores.
    rows_read = tile_m / WGMMA_M * (WGMMA_M + tile_n)
    multiply = _MULTIPLY_SCALE * k_blocks * max(tile_m * tile_n / _OUTPUTS_A_CYCLE, rows_read)
    weight_bytes = k_blocks * tile_n * K_BLOCK_BYTES / (block_tiles if layout.weights_resident else 1)
    load = (fetches * plan.stage_bytes + weight_bytes) / _LOAD_BYTES_A_CYCLE
    _, residual_bytes, output_bytes = map(element_bytes, conv.tensor_dtypes)
    moved_bytes = output_bytes + (residual_bytes if conv.epilogue.residual else 0)
    store = tile_m * min(tile_n, conv.out_channels) * moved_bytes / _STORE_BYTES_A_CYCLE
    laps = max(
        0 if layout.a_stages >= fetches * block_tiles else fetches / (layout.a_stages - _HELD_STAGES),
        0 if layout.weights_resident else k_blocks / (layout.b_stages - _HELD_STAGES),
    )
    main_loop = max(_K_BLOCK_LATENCY * k_blocks, _REFILL_LATENCY * laps, multiply, load)

    outputs = tile_m * tile_n / kernel["warpgroups"]
    convert = _CONVERSION_OVERHEAD + _CONVERSION_CYCLES * outputs if conv.is_quantized else 0

    one_block = (main_loop + _TILE_OVERHEAD + convert + store) * block_tiles / kernel["teams"]
    whole_sm = sm_tiles * max(multiply, load + store)
    exchange = _EXCHANGE_LATENCY + sm_blocks * tile_m * tile_n / _EXCHANGED_SUMS_A_CYCLE if split > 1 else 0
    # Blocks that may share an SM start earlier, but may pile up on it.
    is_exclusive = blocks_per_sm(kernel["shared_kib"]) == 1
    placement = _LATE_START if is_exclusive else _PILE_UP_SHARE * whole_sm if sm_blocks == 1 else 0
    return max(one_block, whole_sm) + _UNHIDDEN_SHARE * min(one_block, whole_sm) + exchange + placement
