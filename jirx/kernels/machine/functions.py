"""Elementary functions of float vectors, good to ten units in the last place.

Each gives what IEEE arithmetic gives for NaN and infinity. As in XLA, subnormal numbers count as zero.
"""

import math
from collections.abc import Sequence

from jirx.kernels.machine.language import Vector, constant, lanes, select

# The first part of log(2) has so few bits that a product with it is exact.
_LOG_2 = 0.693359375, math.log(2) - 0.693359375
_EXP_SERIES = [1 / math.factorial(n) for n in range(8)]
# erf(x) / x as a ratio of polynomials in x ** 2: a minimax fit, with a relative error of 2e-8 up to 3.92.
_ERF_ABOVE = 1.12837915, 0.190407258, 0.05274884, 0.0037656538, 0.000284883951, 2.0500861e-06
_ERF_BELOW = 1, 0.50207678, 0.11410945, 0.0149692908, 0.00116254517, 3.80917682e-05
_ERF_IS_ONE = 3.92
# The same for tanh, up to 9.02. Further on the ratio is a little above 1, and is cut off there.
_TANH_ABOVE = 1, 0.133826871, 0.00349745751, 2.06358194e-05, 1.33842863e-08
_TANH_BELOW = 1, 0.467160084, 0.0258843603, 0.000328851706, 7.79024737e-07
_TANH_IS_ONE = 12.0


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def at_least(x: Vector, bound: Vector | float) -> Vector:
    """The maximum with a bound that is not NaN, which is one instruction."""
    return select(x < bound, x.like(bound), x)


def at_most(x: Vector, bound: Vector | float) -> Vector:
    return select(x > bound, x.like(bound), x)


def maximum(x: Vector, y: Vector) -> Vector:
    return select(y.is_nan(), y, at_least(x, y)) if x.dtype == "float32" else at_least(x, y)


def minimum(x: Vector, y: Vector) -> Vector:
    return select(y.is_nan(), y, at_most(x, y)) if x.dtype == "float32" else at_most(x, y)


def magnitude(x: Vector) -> Vector:
    return x.intrinsic("fabs") if x.dtype == "float32" else select(x < 0, -x, x)


def exp(x: Vector) -> Vector:
    x = at_most(at_least(x, -87.5), 89.0)
    # The sum rounds x / log(2) to an integer n, and leaves in its low bits the exponent of 2 ** (n - 1). That
    # power is 0 at the lower bound of x, and still finite at the upper one.
    rounder = 3 * 2.0**22 + 126
    shifted = x * (1 / math.log(2)) + rounder
    n = shifted - rounder
    rest = x - n * _LOG_2[0] - n * _LOG_2[1]
    return _polynomial(rest, [2 * c for c in _EXP_SERIES[:7]]) * (shifted.bits_as("int32") << 23).bits_as(
        "float32"
    )


def expm1(x: Vector) -> Vector:
    return select(magnitude(x) < 0.35, x * _polynomial(x, _EXP_SERIES[1:]), exp(x) - 1)


def log(x: Vector) -> Vector:
    # x is m * 2 ** n, with m between the square roots of 1 / 2 and of 2.
    bits, root_of_half = x.bits_as("int32"), 0x3F3504F3
    exponent = (bits - root_of_half) >> 23
    m, n = (bits - (exponent << 23)).bits_as("float32"), exponent.astype("float32")
    s = (m - 1) / (m + 1)
    result = n * _LOG_2[0] + (s * _polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)]) + n * _LOG_2[1])
    edge = select(x.equals(0), constant(-math.inf), select(x > 0, x, math.nan))
    return select((x > 0) & (x < math.inf), result, edge)


def log1p(x: Vector) -> Vector:
    # The quotient makes up for the rounding of the sum.
    total = x + 1
    return select(total.equals(1) | x.equals(math.inf), x, log(total) * (x / (total - 1)))


def logistic(x: Vector) -> Vector:
    return 1 / (exp(-x) + 1)


def tanh(x: Vector) -> Vector:
    x = at_most(at_least(x, -_TANH_IS_ONE), _TANH_IS_ONE)
    square = x * x
    ratio = x * _polynomial(square, _TANH_ABOVE) / _polynomial(square, _TANH_BELOW)
    return at_most(at_least(ratio, -1), 1)


def erf(x: Vector) -> Vector:
    square = x * x
    ratio = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    return select(square > _ERF_IS_ONE**2, constant(1).intrinsic("copysign", x), ratio)


def of_member(x: Vector, member: int, depth: int) -> Vector:
    """Where each `depth` lanes are a group, gives each lane one member of its own group."""
    return x.shuffled(x, [lane // depth * depth + member for lane in range(lanes())])
