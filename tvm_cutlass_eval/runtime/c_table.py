"""What include/tvm_cutlass_eval.h reads in place of the manifests, so that C needs no JSON parser.

It is a run of 64-bit words. A text is its count of words, and then its bytes, which end in at least one zero.
"""

import math
from array import array
from collections.abc import Iterator, Sequence

from tvm_cutlass_eval.runtime.manifest import Manifest, Port

_WORD_BYTES = 8
_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6, "float8_e4m3fn": 10}


def c_table(manifests: Sequence[Manifest]) -> bytes:
    first = manifests[0]
    words = [*_text(first.model), *_text(first.arch), len(manifests), len(first.inputs), len(first.outputs)]
    for manifest in manifests:
        words += _text(manifest.symbol)
        for port in (*manifest.inputs, *manifest.outputs):
            words += _port(port)
    return array("q", words).tobytes()


def _port(port: Port) -> Iterator[int]:
    kind = port.dtype.rstrip("0123456789")
    bits = int(port.dtype.removeprefix(kind) or 8)
    yield from (*_text(port.name), *_text(port.dtype), _DLPACK_CODES[kind], bits)
    yield from (math.prod(port.shape) * bits // 8, len(port.shape), *port.shape)


def _text(text: str) -> list[int]:
    encoded = text.encode(errors="replace")
    count = len(encoded) // _WORD_BYTES + 1
    return [count, *array("q", encoded.ljust(count * _WORD_BYTES, b"\0"))]
