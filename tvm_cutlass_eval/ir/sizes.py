"""Sizes that are known only at run time.

Each symbol has a prime as its stand-in, so a product of symbols can be read back from its value alone.
Arithmetic on a `Size` is recorded, for the player to repeat, and a comparison is decided by the stand-ins.
That is safe because a prime is as unaligned as a size can be. A `Size` is no `int`, so code that would fix
one for good raises a TypeError.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import total_ordering
from typing import Any


def _magic_shift(divisor: int, _: int) -> int:
    return (divisor - 1).bit_length()


def _magic_multiplier(divisor: int, shift: int) -> int:
    return (((1 << shift) - divisor) << 32) // divisor + 1


# In the order of runtime/csrc/sizes.h.
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "min": min,
    "magic_shift": _magic_shift,
    "magic_multiplier": _magic_multiplier,
}


@total_ordering
class Size:
    """`operation` of two operands, or else a whole number times the symbols in `primes`."""

    __slots__ = ("hint", "operands", "operation", "primes")

    def __init__(
        self, hint: int, primes: tuple[int, ...] = (), operation: str = "", operands: tuple[Any, ...] = ()
    ) -> None:
        self.hint, self.primes, self.operation, self.operands = hint, primes, operation, operands

    @property
    def coefficient(self) -> int:
        return self.hint // math.prod(self.primes)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, float):
            return self.hint + other
        if isinstance(other, Size) and self.primes and self.primes == other.primes:
            return _product(self.hint + other.hint, self.primes)
        return apply("add", self, other) if isinstance(other, Size) or other else self

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float):
            return self.hint * other
        if self.primes and (primes := _primes_of(other)) is not None:
            return _product(self.hint * hint(other), (*self.primes, *primes))
        return apply("multiply", self, other) if other != 0 or isinstance(other, Size) else 0

    def __floordiv__(self, other: Any) -> Any:
        primes = _primes_of(other)
        if self.primes and primes is not None and self.hint % hint(other) == 0:
            return lifted(self.hint // hint(other), set(self.primes))
        return apply("divide", self, other)

    def __rfloordiv__(self, other: int) -> Any:
        return apply("divide", other, self) if other else 0

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: int) -> Any:
        return other - other // self * self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self.hint < 0 else self

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    # A float is an estimate, such as a cost, and never reaches a kernel.
    def __truediv__(self, other: Any) -> float:
        return self.hint / hint(other)

    def __rtruediv__(self, other: Any) -> float:
        return other / self.hint

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        return self.hint == hint(other)

    def __lt__(self, other: Any) -> bool:
        return self.hint < hint(other)

    def __bool__(self) -> bool:
        return bool(self.hint)

    def __hash__(self) -> int:
        """Not the hint's own, so that no cache mistakes it for that number."""
        return hash((Size, self.hint))

    def __repr__(self) -> str:
        return f"~{self.hint}"


def hint(size: Any) -> Any:
    return size.hint if isinstance(size, Size) else size


def is_symbolic(sizes: Iterable[Any]) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def lifted(value: int, symbols: Iterable[int]) -> Any:
    """The product that has this value when each of `symbols` is its stand-in."""
    primes, rest = [], value
    for prime in symbols:
        while rest and rest % prime == 0:
            primes.append(prime)
            rest //= prime
    return _product(value, primes)


def apply(operation: str, a: Any, b: Any) -> Any:
    value = OPERATIONS[operation](hint(a), hint(b))
    return Size(value, (), operation, (a, b)) if is_symbolic((a, b)) else value


def smaller(a: Any, b: Any) -> Any:
    """The minimum at run time. The built-in one would choose by the stand-ins."""
    return apply("min", a, b)


def larger(a: Any, b: Any) -> Any:
    return -smaller(-a, -b)


def is_never_less(a: Any, b: Any) -> bool:
    """False where that cannot be told."""
    return _primes_of(a) is not None and _primes_of(a) == _primes_of(b) and a >= b


def evaluated(size: Any, values: Mapping[int, int]) -> Any:
    """`values` has each symbol's, by its stand-in."""
    if not isinstance(size, Size):
        return size
    if size.primes:
        return size.coefficient * math.prod(values[prime] for prime in size.primes)
    return OPERATIONS[size.operation](*(evaluated(operand, values) for operand in size.operands))


def _product(value: int, primes: Iterable[int]) -> Any:
    primes = tuple(sorted(primes))
    return Size(value, primes) if primes and value else value


def _primes_of(size: Any) -> tuple[int, ...] | None:
    """None for what is not a product."""
    return (size.primes or None) if isinstance(size, Size) else ()
