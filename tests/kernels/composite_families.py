"""How to draw calls of the ops that are planned from their own functions. They join `FAMILIES`."""

import collections

from jirx import ops
from tests.kernels.families import arithmetic, data_format_of, factor, family, first_of


@arithmetic("einsum", 8)
def _einsum(d, op):
    equations = "nkctv,kvw->nctw bhid,bhjd->bhij bij,jk,bk->bi ij,ij->i ii->i ij->ji i,j->ij ...i,i ij,jk->"
    equation, sizes = d.choice(*equations.split()), collections.defaultdict(lambda: d.size(5, 20))
    terms = equation.split("->")[0].split(",")
    d.has_specials &= len(terms) < 3 and not equation.endswith("->")  # The order of sums is open.
    return op([d.view(*(sizes[letter] for letter in term.replace("...", "xy"))) for term in terms], equation)


@arithmetic("addmm baddbmm fc gemm_epilogue fused_gemm_epilogue mv dot")
def _other_product(d, op):
    rows, depth, columns = (d.size(20, 150) for _ in range(3))
    batch = [d.size(3)] * (op.name == "baddbmm")
    x, y = d.view(*batch, rows, depth), factor(d, *batch, depth, columns)
    if op.name in ("mv", "dot"):
        return op(x, d.view(*x.shape[op.name == "mv" :]))
    if op.name in ("addmm", "baddbmm"):
        return op(d.view(*batch, d.choice(1, rows), columns), x, y, d.choice(0.0, 0.5), 2.0)
    name = "activation" if op.name == "fused_gemm_epilogue" else "activation_type"
    return first_of(op(x, y, d.weight(columns), **d.choice({}, {name: "relu"}, {name: "gelu"})))


@arithmetic("variance var std frobenius_norm mean_all norm rms_norm")
def _other_reduction(d, op):
    x = d.view(*d.shape(d.integer(1, 3)), d.integer(2, 20))
    if op.name == "rms_norm":
        return op(x, d.weight(x.shape[-1]))[0]
    if op.name in ("norm", "mean_all"):
        return first_of(op(x, *[d.axis(x.ndim)] * (op.name == "norm")))
    return op(x, d.axes(x.ndim, least=0), d.flag())


@family("argmax argmin", 4)
def _position(d, op):
    x = ops.round(d.view(*d.shape(d.integer(1, 4))) * d.choice(1.0, 100.0))
    return op(x, d.axis(x.ndim), d.flag(), d.integer(0, 4) == 0, d.choice("int32", "int64"))


@family("temporal_shift pixel_unshuffle repeat_interleave expand_as unfold tril triu maxout")
def _rearrangement(d, op):
    count, data_format = d.integer(1, 3), data_format_of(d, 2)
    x = d.view(*(count * d.integer(3, 6) for _ in range(4)))
    arguments = {
        "temporal_shift": (count, d.choice(0.1, 0.25, 0.5), data_format),
        "pixel_unshuffle": (count, data_format),
        "repeat_interleave": (count, d.axis(4)),
        "expand_as": (None, [2, *x.shape]),
        "unfold": (d.integers(1, 3, 2), d.integers(1, 2, 2), d.integers(0, 1, 4)),
        "maxout": (count, d.choice(1, -1)),
    }
    return op(x, *arguments.get(op.name, [d.integer(-3, 3)]))


@arithmetic("swiglu")
def _gated(d, op):
    shape = *d.shape(d.integer(1, 2)), 2 * d.size(20)
    return op(*(d.view(*shape) for _ in range(d.integer(1, 2))))
