"""Launches of odd sizes for every kernel of the catalogue. tests/gpu runs them, and tests/unit binds them."""

from dataclasses import replace
from functools import partial

import numpy as np

from tvm_cutlass_eval.ir.activations import ACTIVATIONS
from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.plan import workload as w
from tvm_cutlass_eval.plan.plan import Buffer, Launch, View
from tvm_cutlass_eval.plan.stem import split_stem
from tvm_cutlass_eval.tuning.examples import example_launch

FULL = w.Epilogue(("bias", "add", "relu"))
BIASED = w.Epilogue(("bias", "silu"))
HALF = {"dtype": "float16"}


def conv(size, channels, kernel=3, batch=2, stride=1, dilation=1, padding=None, epilogue=FULL, **rest):
    kernel = kernel if isinstance(kernel, tuple) else (kernel, kernel)
    return w.Conv2d(
        batch=batch,
        size=size,
        in_channels=channels[0],
        out_channels=channels[1],
        kernel=kernel,
        stride=stride if isinstance(stride, tuple) else (stride, stride),
        dilation=(dilation, dilation),
        padding=padding or tuple(dilation * (taps // 2) for taps in kernel * 2),
        epilogue=epilogue,
        **(HALF | rest),
    )


def depthwise(size, channels, **rest):
    return conv(size, (channels, channels), groups=channels, **rest)


def attention(queries, keys, head_size, **rest):
    return w.Attention(
        batch=2, heads=3, queries=queries, keys=keys, head_size=head_size, scale=0.2, **(HALF | rest)
    )


def pool(mode, out_size, kernel, stride, padding):
    window = {"kernel": (kernel, kernel), "stride": (stride, stride), "padding": (padding,) * 4}
    return w.Pool2d(mode=mode, batch=2, size=(13, 10), out_size=out_size, channels=21, **window, **HALF)


def resize(mode, out_size, **rest):
    return w.Resize(mode=mode, batch=2, size=(5, 7), out_size=out_size, channels=21, **(HALF | rest))


def squeeze_excite(pixels, channels, squeezed, activation, gate, **rest):
    sizes = {"pixels": pixels, "channels": channels, "squeezed": squeezed}
    return w.SqueezeExcite(batch=3, activation=activation, gate=gate, **sizes, **(HALF | rest))


def normed(m, k, n, steps, dtype="float16", **norm):
    layer = w.Matmul(m=m, k=k, n=n, epilogue=w.Epilogue(steps), dtype=dtype)
    return w.NormedMatmul(layer=layer, dtype=dtype, epsilon=1e-3, **norm)


def stem(block, out_size, out_channels):
    geometry = {"block": block, "origin": (3, 2), "out_size": out_size, "out_channels": out_channels}
    return w.SpaceToDepth(batch=2, size=(21, 18), channels=3, **geometry, **HALF)


def back_to_back(rows, channels, first=FULL, second=BIASED, keeps_first=True, dtype="float16"):
    narrow, wide, last = channels
    opening = w.Matmul(m=rows, k=narrow, n=wide, epilogue=first, dtype=dtype)
    closing = w.Matmul(m=rows, k=wide, n=last, epilogue=second, dtype=dtype)
    return w.Pair(first=opening, second=closing, keeps_first=keeps_first, dtype=dtype)


def feed_forward(rows, channels, second=FULL, keeps_sum=False, dtype="float16", **norm):
    layers = back_to_back(rows, channels, BIASED, second, keeps_first=False, dtype=dtype)
    last = w.LayerNorm(rows=rows, channels=channels[2], epsilon=1e-5, dtype=dtype, **norm)
    return w.Pair(first=layers, second=last, keeps_first=keeps_sum, dtype=dtype)


def excited(size, channels, squeezed, **rest):
    first = depthwise(size, channels, batch=3, **({"epilogue": BIASED} | rest))
    pixels = first.out_size[0] * first.out_size[1]
    second = squeeze_excite(pixels, channels, squeezed, "silu", "sigmoid", dtype=first.dtype)
    return w.Pair(first=first, second=second, dtype=first.dtype)


def chained(first, *others):
    for second in others:
        first = w.Pair(first=first, second=second, dtype=first.output.dtype)
    return first


def inverted(size, channels, squeezed=0, first=BIASED, dtype="float16", **rest):
    expansion = conv(size, channels, kernel=1, batch=3, epilogue=first, dtype=dtype)
    second = depthwise(size, channels[1], batch=3, dtype=dtype, **({"epilogue": BIASED} | rest))
    pixels = second.out_size[0] * second.out_size[1]
    gate = squeeze_excite(pixels, channels[1], squeezed, "silu", "sigmoid", dtype=dtype)
    return chained(expansion, second, *[gate] * bool(squeezed))


def bottleneck(size, channels, first=BIASED, second=FULL, dtype="float16", batch=3, **rest):
    """With four counts of channels there is a last convolution. A first one with a residual is kept."""
    opening = conv(size, channels[:2], epilogue=first, dtype=dtype, batch=batch, **rest)
    pointwise = partial(conv, opening.out_size, kernel=1, dtype=dtype, batch=batch)
    wide = pointwise(channels[1:3], epilogue=second)
    pair = w.Pair(first=opening, second=wide, keeps_first=bool(first.residual), dtype=dtype)
    if len(channels) < 4:
        return pair
    return w.Pair(first=pair, second=pointwise(channels[2:], epilogue=BIASED), keeps_first=True, dtype=dtype)


def whole_stem(size, channels, kernel, window=(), epilogue=BIASED, **rest):
    """`window` is the pool's side, stride and padding. Its last window may overhang."""
    strided = conv(size, channels, kernel, stride=2, epilogue=epilogue, **rest)
    gather, dense, _ = split_stem(strided, np.zeros((channels[1], kernel, kernel, channels[0])))
    if not window:
        return chained(gather, dense)
    side, stride, padding = window
    out_size = tuple(-(-(each + padding - side) // stride) + 1 for each in dense.out_size)
    sizes = {"batch": dense.batch, "size": dense.out_size, "channels": channels[1], "dtype": dense.dtype}
    return chained(gather, dense, replace(pool("max", out_size, *window), **sizes))


# Every candidate runs these.
EVERY_KERNEL = {
    "back to back": back_to_back(40_001, (64, 256, 61)),
    "wide back to back": back_to_back(20_001, (128, 512, 256)),
    "feed-forward": feed_forward(777, (256, 1100, 248), w.Epilogue(("bias", "add"))),
    "excited": excited((13, 15), 1048, 43),
    "inverted block": inverted((13, 15), (72, 200), 43),
    "bottleneck": bottleneck((101, 123), (64, 64, 256, 61), batch=5),
    "pooled stem": whole_stem((301, 277), (3, 64), 7, (3, 2, 1), batch=7),
    "overhanging tile": w.Matmul(m=100, n=256, k=256, epilogue=FULL, **HALF),
    "many turns": w.Matmul(m=70_001, n=255, k=72, epilogue=FULL, **HALF),
    "large linear": w.Matmul(m=2001, n=1001, k=1590, epilogue=w.Epilogue(("bias", "add")), **HALF),
    "batched tiles": w.BatchMatmul(batch=7, m=300, n=224, k=650, **HALF),
    "gated": w.GatedMatmul(m=2500, n=1376, k=200, gate=w.Epilogue(("silu",)), **HALF),
    "rotary": w.RotaryMatmul(m=2331, n=1001, k=390, rotated=720, head_size=80, positions=333, **HALF),
    "after a norm": normed(2001, 480, 1001, ("bias", "gelu"), normalizes="x"),
    "between norms": normed(
        2001, 390, 864, ("bias", "add"), normalizes="residual", keeps_moments=True, scales=True
    ),
    "deep": conv((7, 9), (520, 200)),
    "large image": conv((150, 131), (64, 136), batch=3, epilogue=BIASED),
    "depthwise": depthwise((15, 13), 140),
    "attention": attention(100, 333, 32),
    "many heads": replace(attention(600, 70, 32), batch=8, heads=8),
    "blocks that stay": replace(attention(300, 790, 64), batch=7, heads=11),
}

# A few candidates of each kind run these.
OTHERS = {
    "3 in": conv((19, 23), (3, 21)),
    "1 in": conv((19, 23), (1, 8), kernel=5),
    "24 in": conv((40, 37), (24, 24)),
    "48 in": conv((20, 37), (48, 192)),
    "80 in": conv((28, 28), (80, 320)),
    "stem": conv((67, 59), (16, 64), kernel=4, padding=(0, 0, 0, 0), epilogue=BIASED),
    "7x7": conv((17, 18), (128, 40), kernel=7),
    "1x7": conv((17, 17), (160, 160), kernel=(1, 7)),
    "stride 2": conv((29, 30), (72, 64), stride=2),
    "1x1 stride 2": conv((14, 15), (256, 96), kernel=1, stride=2),
    "unequal strides": conv((29, 30), (16, 64), stride=(1, 3)),
    "stride past TMA": conv((40, 40), (16, 32), stride=9),
    "padded on two sides": conv((8, 8), (32, 32), stride=2, padding=(0, 0, 1, 1)),
    "dilated": conv((32, 32), (128, 64), dilation=12),
    "slices": conv((9, 19), (384, 72), batch=6, slices=w.Slices(5, 3, 3, 2, 1, 1)),
    "groups": conv((14, 14), (128, 128), groups=32),
    "odd groups": conv((9, 9), (90, 150), groups=3),
    "multiplier": conv((9, 9), (40, 80), groups=40),
    "one row": w.Matmul(m=1, n=1000, k=2048, epilogue=w.Epilogue(("bias",)), **HALF),
    "bf16 linear": w.Matmul(m=1001, n=1001, k=1777, epilogue=w.Epilogue(("gelu", "add")), dtype="bfloat16"),
    "fp32 linear": w.Matmul(
        m=1100, n=520, k=1590, epilogue=w.Epilogue(("multiply", "relu")), dtype="float32"
    ),
    "before a norm": normed(1999, 520, 640, ("bias", "add"), "bfloat16", keeps_moments=True),
    "gated after an RMS norm": w.NormedMatmul(
        layer=w.GatedMatmul(m=999, n=736, k=640, gate=w.Epilogue(("silu",)), **HALF),
        normalizes="x",
        centered=False,
        epsilon=1e-3,
        **HALF,
    ),
    "rotary after a norm": w.NormedMatmul(
        layer=w.RotaryMatmul(
            m=999, n=1152, k=640, rotated=768, head_size=128, positions=999, dtype="bfloat16"
        ),
        normalizes="x",
        epsilon=1e-3,
        dtype="bfloat16",
    ),
    "fp32 rotary": w.RotaryMatmul(
        m=1100, n=840, k=520, rotated=840, head_size=24, positions=50, dtype="float32"
    ),
    "weights at run time": conv((9, 11), (21, 43), run_time_weights=True),
    "linear on weights at run time": w.Matmul(m=77, n=96, k=45, epilogue=FULL, run_time_weights=True, **HALF),
    "bf16": conv((14, 14), (72, 100), dtype="bfloat16"),
    "fp32": conv((14, 14), (76, 100), dtype="float32"),
    "fp16 sums": conv((14, 14), (72, 100), accumulate="float16"),
    "perceptron": back_to_back(999, (90, 384, 96), BIASED, FULL, keeps_first=False, dtype="bfloat16"),
    "feed-forward before an RMS norm": feed_forward(
        4801, (180, 2048, 192), keeps_sum=True, dtype="bfloat16", centered=False
    ),
    "feed-forward of convs": chained(
        conv((9, 13), (72, 530), kernel=1, epilogue=BIASED), conv((9, 13), (530, 72), kernel=1)
    ),
    "feed-forward of few rows": feed_forward(3, (24, 520, 40), w.Epilogue()),
    "excited, stride 2": excited((41, 37), 72, 24, stride=2, epilogue=w.Epilogue(), dtype="float32"),
    "inverted, stride 2": inverted((61, 47), (16, 70), stride=2, first=w.Epilogue(("relu",))),
    "inverted and dilated": inverted((19, 33), (40, 120), 30, kernel=5, dilation=2, dtype="bfloat16"),
    "deep inverted block": inverted((7, 6), (376, 1000), 300, epilogue=w.Epilogue()),
    "inverted, padded on two sides": inverted((10, 12), (24, 24), stride=2, padding=(0, 0, 1, 1)),
    "strided bottleneck": bottleneck((29, 31), (136, 120, 448, 250), stride=2),
    "subsampled bottleneck": replace(bottleneck((31, 29), (40, 64, 128, 61)), kept_stride=(2, 3)),
    "kept before a 1x1": bottleneck((21, 19), (128, 128, 101), FULL, BIASED, "bfloat16"),
    "wide before a 1x1": bottleneck((21, 19), (48, 184, 43), dilation=2),
    "narrow stem": whole_stem((45, 51), (3, 21), 3, epilogue=w.Epilogue()),
    "wide stem": whole_stem((40, 38), (4, 100), 6, (2, 2, 0), dtype="bfloat16"),
    "grey stem": whole_stem((9, 150), (1, 40), 5, (3, 1, 1), w.Epilogue(("bias", "leaky_relu"), slope=0.1)),
    "batched": w.BatchMatmul(batch=5, m=77, n=50, k=45, **HALF),
    "depthwise stride 2": depthwise((31, 33), 21, stride=2, epilogue=BIASED),
    "depthwise dilated": depthwise((17, 19), 72, kernel=5, dilation=2),
    "depthwise strided and dilated": depthwise((17, 19), 16, stride=2, dilation=3, dtype="float32"),
    "masked attention": attention(65, 129, 64, masked=True),
    "causal attention": attention(150, 150, 40, causal=True, dtype="bfloat16"),
    "attention round its ring": attention(200, 1100, 64),
    "causal attention round its ring": attention(700, 700, 128, causal=True),
    "attention in three slabs": attention(1, 50, 80, masked=True),
    "narrow attention": replace(attention(70, 9, 8), scale=-0.3),
    "grouped queries": replace(attention(130, 200, 64, causal=True), heads=6, head_group=3),
    "attention whose peaks grow": replace(attention(150, 900, 64), scale=2.0),
    "masked attention whose peaks grow": replace(attention(70, 400, 32, masked=True), scale=30.0),
    "staying blocks whose peaks grow": replace(attention(200, 900, 128), scale=1.5, batch=7, heads=11),
    "fp32 mask": attention(65, 129, 64, masked=True, mask_is_fp32=True),
    "fp32 attention": attention(33, 70, 128, masked=True, dtype="float32"),
    "max pool": pool("max", (7, 5), 3, 2, 1),
    "bf16 max pool": replace(pool("max", (13, 10), 7, 1, 3), dtype="bfloat16"),
    "fp32 max pool": replace(pool("max", (6, 5), 2, 2, 0), dtype="float32"),
    "overhanging pool": pool("average", (7, 6), 3, 2, 1),
    "pool inside": pool("average_inside", (13, 10), 7, 1, 3),
    "global pool": w.GlobalPool(batch=3, pixels=777, channels=75, **HALF),
    "squeeze-excite": squeeze_excite(49, 1056, 44, "silu", "sigmoid"),
    "squeeze-excite in ranges": squeeze_excite(3001, 72, 23, "relu", "hardsigmoid"),
    "wide squeeze-excite": squeeze_excite(5, 2568, 700, "relu", "sigmoid", dtype="float32"),
    "nearest": resize("nearest", (10, 14)),
    "nearest, uneven": resize("nearest", (13, 3)),
    "bilinear": resize("bilinear", (11, 4)),
    "corners": resize("bilinear_corners", (41, 31), channels_first=True),
    "planes": resize("bilinear", (80, 112), channels_first=True),
    "layer norm": w.LayerNorm(rows=3001, channels=250, epsilon=1e-5, **HALF),
    "narrow layer norm": w.LayerNorm(rows=9, channels=21, epsilon=1e-5, **HALF),
    "RMS norm": w.LayerNorm(
        rows=301, channels=2050, epsilon=1e-5, centered=False, run_time_weights=True, **HALF
    ),
    "group norm": w.GroupNorm(
        batch=2, pixels=9001, channels=90, groups=9, epsilon=1e-5, epilogue=w.Epilogue(("silu",)), **HALF
    ),
    "instance norm": w.GroupNorm(batch=3, pixels=7, channels=21, groups=21, epsilon=1e-5, dtype="bfloat16"),
    "one group": w.GroupNorm(batch=1, pixels=777, channels=200, groups=1, epsilon=1e-5, dtype="float32"),
    "softmax": w.Softmax(rows=3001, channels=250, **HALF),
    "narrow softmax": w.Softmax(rows=2999, channels=33, dtype="bfloat16"),
    "wide softmax": w.Softmax(rows=9, channels=8190, dtype="float32"),
    "wide layer norm": w.LayerNorm(rows=9, channels=3000, epsilon=1e-5, dtype="float32"),
    "elementwise": w.Elementwise(rows=9001, channels=250, scaled=True, epilogue=FULL, **HALF),
    "rows copied": w.Elementwise(rows=7, channels=3, **HALF),
    "space to depth": stem(2, (14, 12), 16),
    "padding alone": stem(1, (27, 22), 8),
    "patches": stem(4, (6, 5), 48),
}

EPILOGUES = [
    w.Epilogue(steps, slope=0.1 if "leaky_relu" in steps else 0.0)
    for activation in ACTIVATIONS
    for steps in [("bias", activation), ("add", activation), ("bias", activation, "multiply")]
] + [w.Epilogue(), w.Epilogue(("multiply", "relu")), w.Epilogue(("bias", "silu", "add"))]


def needs_hopper(workload):
    """Other cards run it as several launches."""
    return isinstance(workload, w.Pair | w.GatedMatmul | w.RotaryMatmul | w.NormedMatmul) or bool(
        getattr(workload, "slices", ())
    )


def with_epilogue(epilogue):
    yield example_launch(conv((9, 11), (136, 43), epilogue=epilogue))
    yield example_launch(depthwise((9, 11), 43, epilogue=epilogue))
    yield example_launch(w.Elementwise(rows=99, channels=43, epilogue=epilogue, **HALF))


def broadcast_residuals():
    launch = example_launch(conv((9, 11), (136, 48)))
    for strides in [(48, 0, 1), (0, 48, 1)]:
        residual = replace(launch.inputs[-1], shape=(2, 99, 48), strides=strides)
        yield replace(launch, inputs=(*launch.inputs[:-1], residual))


def broadcast_attention():
    """A mask that all queries share, and then keys that all heads share."""
    launch = example_launch(attention(150, 333, 64, masked=True))
    q, k, v, mask = launch.inputs
    yield replace(launch, inputs=(q, k, v, replace(mask, strides=(333, 0, 0, 1))))
    yield replace(launch, inputs=(q, replace(k, strides=(*k.strides[:2], 0, 1)), v, mask))


def copies():
    shape = (3, 37, 40)
    for offset, strides in [(0, (1480, 1, 37)), (8, (4000, 48, 1)), (1, (4000, 43, 1)), (0, (0, 2, 80))]:
        source = View(Buffer("input", "float16", 12_000), offset, shape, strides)
        yield Launch(
            w.Copy(shape=shape, **HALF), (source,), (View.dense(Buffer("output", "float16", 4440), shape),)
        )


def every_kernel(launch, target):
    families = ("auto", "ampere")
    return list(
        dict.fromkeys(kernel for name in families for kernel in catalogue.candidates(launch, target, name))
    )


def some_kernels(launch, target):
    """The cost model's favourite of each family, way of fetching and splitting."""
    kinds = {}
    for kernel in every_kernel(launch, target):
        parameters = dict(kernel.parameters)
        patch = parameters.get("patch", 0)
        kinds.setdefault(
            (
                kernel.family,
                patch > 0,
                patch == 8,
                parameters.get("split", 1) > 1,
                parameters.get("warpgroups", 0) * (kernel.family == "hopper_bottleneck"),
                "stays" in parameters,
                parameters.get("cluster", 0) > (kernel.family == "hopper_gemm"),
            ),
            kernel,
        )
    return list(kinds.values())


def all_cases():
    """Name, launch, and the function that picks its kernels."""
    yield from ((name, example_launch(each, margin=8), every_kernel) for name, each in EVERY_KERNEL.items())
    yield from ((name, example_launch(each, margin=8), some_kernels) for name, each in OTHERS.items())
    for epilogue in EPILOGUES:
        for launch in with_epilogue(epilogue):
            yield f"{launch.workload.op} {'+'.join(epilogue.steps)}", launch, some_kernels
    broadcasts = (*broadcast_residuals(), *broadcast_attention())
    yield from ((f"broadcast {index}", launch, some_kernels) for index, launch in enumerate(broadcasts))
    yield from ((f"copy {index}", launch, some_kernels) for index, launch in enumerate(copies()))
