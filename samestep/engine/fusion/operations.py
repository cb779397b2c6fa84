"""The operations that a kernel can do, in C.

`{0}`, `{1}`… are the arguments in the order of ATen's schema, and `{f}` is a float32 function's
suffix. They also serve for in-place variants.
"""

from __future__ import annotations

from typing import Any

import torch

COUNT = "numel"  # the operation that counts a tensor's elements
_LIBRARY = """acos asin atan asinh atanh ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log
    log10 log1p log2 sin sinh sqrt tan tanh trunc"""

#: Their arguments take the dtype of the result.
ARITHMETIC = {
    **{name: name + "{f}({0})" for name in _LIBRARY.split()},
    **{name: name + "{f}({0}, {1})" for name in "atan2 copysign fmax fmin fmod hypot pow".split()},  # noqa: SIM905
    **dict.fromkeys(["clone", "_to_copy", "scalar_tensor"], "{0}"),
    **dict.fromkeys(["copy", "fill", "full", "full_like"], "{1}"),
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros", "empty_like"], "0"),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], "1"),
    **dict.fromkeys(["sign", "sgn"], "({0} > 0) - ({0} < 0)"),
    **dict.fromkeys(["maximum", "clamp_min"], "LARGER({0}, {1})"),
    **dict.fromkeys(["minimum", "clamp_max"], "SMALLER({0}, {1})"),
    "abs": "fabs{f}({0})",
    "add": "{0} + {2} * {1}",
    "addcdiv": "{0} + {3} * {1} / {2}",
    "addcmul": "{0} + {3} * {1} * {2}",
    "clamp": "SMALLER(LARGER({0}, {1}), {2})",
    "div": "{0} / {1}",
    "div trunc": "trunc{f}({0} / {1})",
    "lerp": "fabs{f}({2}) < 0.5f ? {0} + {2} * ({1} - {0}) : {1} - ({1} - {0}) * (1 - {2})",
    "masked_fill": "{1} ? {2} : {0}",
    "mul": "{0} * {1}",
    "nan_to_num": "{0} != {0} ? {1} : {0} == INFINITY ? {2} : {0} == -INFINITY ? {3} : {0}",
    "neg": "-{0}",
    "new_full": "{2}",
    "reciprocal": "1 / {0}",
    "relu": "LARGER({0}, 0)",
    "remainder": "WITH_SIGN_OF(fmod{f}({0}, {1}), {1})",
    "round": "rint{f}({0})",
    "rsqrt": "1 / sqrt{f}({0})",
    "rsub": "{1} - {2} * {0}",
    "sigmoid": "1 / (1 + exp{f}(-{0}))",
    "softplus": "{0} * {1} > {2} ? {0} : log1p{f}(exp{f}({0} * {1})) / {1}",
    "sub": "{0} - {2} * {1}",
    "where": "{0} ? {1} : {2}",
}
#: Where integers and booleans differ from that.
ON_INTEGERS = {
    **dict.fromkeys(["floor_divide", "div floor"], "floored({0}, {1})"),
    **dict.fromkeys(["ceil", "floor", "round", "trunc"], "{0}"),
    "abs": "{0} < 0 ? -{0} : {0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_not": "~{0}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "div trunc": "quotient({0}, {1})",
    "fmax": ARITHMETIC["maximum"],
    "fmin": ARITHMETIC["minimum"],
    "fmod": "{0} - quotient({0}, {1}) * {1}",
    "pow": "power({0}, {1})",
    "remainder": "{0} - floored({0}, {1}) * {1}",
}
#: Their arguments are promoted among themselves.
PREDICATES = {
    "eq": "{0} == {1}",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "le": "{0} <= {1}",
    "lt": "{0} < {1}",
    "ne": "{0} != {1}",
    "isinf": "({0} == INFINITY) | ({0} == -INFINITY)",
    "isnan": "{0} != {0}",
    "logical_and": "({0} != 0) & ({1} != 0)",
    "logical_not": "{0} == 0",
    "logical_or": "({0} != 0) | ({1} != 0)",
    "logical_xor": "({0} != 0) ^ ({1} != 0)",
}
#: `pow` with these exponents is special-cased, as in torch.
POWERS = {
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "sqrt{f}({0})",
    -0.5: "1 / sqrt{f}({0})",
    -1: "1 / {0}",
    -2: "1 / ({0} * {0})",
}
#: Reductions of a whole tensor, and how each combines elements.
REDUCTIONS = {
    **dict.fromkeys("sum mean dot count_nonzero linalg_vector_norm var std".split(), "SUM"),  # noqa: SIM905
    **dict.fromkeys(["max", "amax", "any"], "LARGER"),
    **dict.fromkeys(["min", "amin", "all"], "SMALLER"),
}
#: These give the same elements in the same order, and share them with their argument.
VIEWS = "_unsafe_view alias detach expand permute squeeze t transpose unsqueeze view".split()  # noqa: SIM905

#: Each dtype's C type in a register, and in memory.
TYPES = {
    torch.float64: ("double", "double"),
    torch.float32: ("float", "float"),
    torch.bfloat16: ("float", "unsigned short"),
    torch.float16: ("float", "unsigned short"),
    torch.int64: ("long long", "long long"),
    torch.int32: ("int", "int"),
    torch.int16: ("short", "short"),
    torch.int8: ("signed char", "signed char"),
    torch.uint8: ("unsigned char", "unsigned char"),
    torch.bool: ("int", "unsigned char"),
}
#: See c/common.h for their `from_`, `to_` and `round_`.
NARROW = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def name_of(op: Any) -> str:
    """An ATen operation's name, which its in-place variant shares."""
    return str(getattr(op, "overloadpacket", op)).removeprefix("aten.").rstrip("_")


def is_pointwise(op: Any) -> bool:
    """Whether it treats all elements alike. Not every torch tags them all so."""
    return torch.Tag.pointwise in op.tags or name_of(op) in ARITHMETIC | ON_INTEGERS | PREDICATES
