"""The floating types, by the names that TVM, NumPy and PyTorch share. Importing this is quick."""

import re

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32")
FP8 = "float8_e4m3fn"
EIGHT_BITS = ("int8", "uint8", FP8)  # what a tensor may be quantised to
POISON = 0xFF  # bytes that are NaN in every floating type


def widened(dtype: str) -> str:
    """The type in which kernels compute values that are stored in `dtype`."""
    return "float32" if dtype in HALVES else dtype


def weight_dtype(dtype: str) -> str:
    """That of the weights of a layer that multiplies in `dtype`."""
    return "int8" if dtype == "uint8" else dtype


def element_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return int(bits[0]) // 8 if bits else 1  # a boolean
