"""Every rewrite, with the vendors that need it. docs/checking.md gives the reasons."""

from __future__ import annotations

import functools
import math
from functools import partial

import torch
from torch import Tensor

from samestep.quirks.findings import CEREBRAS, XLA
from samestep.quirks.rewrites import (
    convolution,
    draws,
    elementwise,
    indexing,
    linalg,
    losses,
    normalization,
    operands,
    pooling,
    reductions,
    resizing,
    scattering,
    sorting,
    special,
    wafer,
)
from samestep.quirks.rewrites.building import Function, pointwise
from samestep.quirks.rewrites.overloads import (
    Rewrite,
    formulas,
    given_the_operator,
    in_place,
    listed,
    or_a_scalar,
    overload,
    torchs,
)
from samestep.utils.ops import op_info

aten = torch.ops.aten


# A key lists overloads. With "(_)", the rewrite serves the in-place form too.
# Where several mend one overload, a vendor's own come first.
_BOTH: dict[str, dict[str, Function]] = {
    "float-operands": given_the_operator(
        operands.of_integers, "clamp clamp_min clamp_max remainder.Scalar"
    ),
    "elementwise": {
        **formulas(
            elementwise,
            "copysign(_).Tensor copysign(_).Scalar exp2(_) hypot(_) logaddexp logit(_) signbit "
            "sinc(_) special_entr special_xlog1py xlogy(_).Tensor",
        ),
        **formulas(elementwise, "fmax fmin heaviside(_)", keeps_integers=True),
        **given_the_operator(elementwise.with_a_number, "xlogy(_).Scalar_Other xlogy.Scalar_Self"),
        "isneginf": pointwise(lambda x: x == -math.inf),
        "isposinf": pointwise(lambda x: x == math.inf),
        "logaddexp2": pointwise(partial(elementwise.logaddexp, unit=math.log(2))),
        "round(_).decimals": pointwise(elementwise.round_to),
        "sgn(_)": pointwise(torch.sign, keeps_integers=True),
        "special_spherical_bessel_j0": pointwise(
            lambda x: elementwise.sinc(x, 1).masked_fill(x.isinf(), 0)
        ),
    },
    "special": {
        **formulas(
            special,
            "i0(_) lgamma(_) mvlgamma(_) polygamma special_erfcx special_i0e special_i1 "
            "special_i1e special_log_ndtr special_ndtri",
            exact=False,
        ),
        "digamma(_)": pointwise(partial(special.polygamma, 0), exact=False),
        "polygamma_": in_place(lambda x, n: x.polygamma(n)),
        "special_modified_bessel_i0": pointwise(special.i0, exact=False),
        "special_modified_bessel_i1": pointwise(special.i1, exact=False),
    },
    "draws": {
        "cauchy_": draws.filling(draws.cauchy),
        "exponential_": draws.filling(draws.exponential),
        "geometric_": draws.filling(draws.geometric),
        "log_normal_": draws.filling(draws.log_normal),
        "multinomial": draws.multinomial,
        "normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor": draws.normal,
    },
    "pooling": {
        "avg_pool2d": partial(pooling.avg_pool, 2),
        "avg_pool3d": partial(pooling.avg_pool, 3),
        "_adaptive_avg_pool2d _adaptive_avg_pool3d": pooling.adaptive_avg_pool,
        "adaptive_max_pool2d adaptive_max_pool3d": pooling.adaptive_max_pool,
        "max_pool2d": partial(pooling.max_pool, 2),
        "max_pool3d": partial(pooling.max_pool, 3),
        "max_pool2d_with_indices": partial(pooling.max_pool_with_indices, 2),
        "max_pool3d_with_indices": partial(pooling.max_pool_with_indices, 3),
    },
    "interpolate": {
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d": partial(resizing.nearest, 0),
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": partial(
            resizing.nearest, 0.5
        ),
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": resizing.linear,
        "grid_sampler_2d grid_sampler_3d": resizing.grid_sample,
    },
    "pixel-shuffle": {
        "pixel_shuffle": resizing.pixel_shuffle,
        "channel_shuffle": resizing.channel_shuffle,
    },
    "unfold": {
        "unfold_copy": indexing.unfold_copy,
        "unfold_backward": indexing.unfold_backward,
        "im2col": convolution.im2col,
    },
    "extremes": {
        **given_the_operator(reductions.extreme, "amax amin"),
        "aminmax": reductions.aminmax,
    },
    "count-bools": {
        **given_the_operator(reductions.cumsum, "cumsum(_)"),
        "count_nonzero count_nonzero.dim_IntList": reductions.count_nonzero,
    },
    "norms": {
        "norm.Scalar norm.ScalarOpt_dim": reductions.vector_norm,
        "norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype": reductions.vector_norm,
        "_pdist_forward": reductions.pairwise_distances,
        "renorm(_)": reductions.renorm,
    },
    "statistics": {
        "cummax": or_a_scalar(partial(sorting.running_extreme, torch.ge)),
        "cummin": or_a_scalar(partial(sorting.running_extreme, torch.le)),
        "histc": scattering.histc,
        "kthvalue": or_a_scalar(sorting.kthvalue),
        "logcumsumexp": or_a_scalar(sorting.logcumsumexp),
        "median": partial(sorting.median_of_all, False),
        "median.dim": or_a_scalar(partial(sorting.median, False)),
        "nanmedian": partial(sorting.median_of_all, True),
        "nanmedian.dim": or_a_scalar(partial(sorting.median, True)),
        "nansum": reductions.nansum,
    },
    "products": {
        "addbmm(_)": partial(linalg.plus_product, linalg.summed_products),
        "addmv(_)": partial(linalg.plus_product, linalg.matrix_vector),
        "baddbmm(_)": linalg.without_addend,
        "linalg_cross": linalg.cross,
        "vdot": lambda a, b: a.conj().dot(b),
    },
    "diagonal": {
        **given_the_operator(indexing.diagonal, "diagonal diagonal_copy"),
        "diagonal_scatter": indexing.diagonal_scatter,
        "diagonal_backward": indexing.diagonal_backward,
    },
    "search": {
        "searchsorted.Tensor searchsorted.Scalar": sorting.searchsorted,
        "bucketize.Tensor bucketize.Scalar": sorting.bucketize,
        "isin.Tensor_Tensor": sorting.isin,
        "nonzero_static": sorting.nonzero_static,
        "tril_indices": partial(sorting.triangle_indices, False),
        "triu_indices": partial(sorting.triangle_indices, True),
    },
    "scatter": {
        "embedding_bag embedding_bag.padding_idx": scattering.embedding_bag,
        "index_reduce(_)": or_a_scalar(scattering.index_reduce),
        "masked_scatter(_)": scattering.masked_scatter,
    },
    "scalars": {
        **given_the_operator(
            reductions.of_a_scalar,
            "all.dim any.dim cumprod _log_softmax prod.dim_int scatter(_).src scatter(_).value "
            "scatter_add(_) _softmax squeeze.dim topk",
        ),
        "gather": indexing.gather,
        "nll_loss_forward": losses.nll_loss,
    },
    "losses": {**torchs("huber_loss"), "multi_margin_loss": losses.multi_margin_loss},
    "decompositions": torchs("_chunk_cat upsample_bicubic2d"),
}
# Every call of these passes through Python, in every step.
_XLA: dict[str, dict[str, Function]] = {
    "half-sums": {
        **given_the_operator(
            operands.in_float32,
            "avg_pool2d avg_pool3d binary_cross_entropy binary_cross_entropy_with_logits cumprod "
            "cumsum linalg_vector_norm _log_softmax mean mean.dim mse_loss nll_loss_forward "
            "nll_loss2d_forward norm.Scalar norm.ScalarOpt_dim prod prod.dim_int smooth_l1_loss "
            "_softmax std.correction std_mean.correction sum sum.dim_IntList trace var.correction "
            "var_mean.correction",
        ),
        "convolution": convolution.with_wide_bias,
    },
    "host-operands": given_the_operator(
        operands.on_one_device,
        "atan2 clamp(_).Tensor index.Tensor lerp(_).Tensor pow.Tensor_Tensor where.self",
    ),
    "centring": {"group_norm": normalization.group_norm, "layer_norm": normalization.layer_norm},
    "running-variance": {
        "native_batch_norm _native_batch_norm_legit": normalization.native_batch_norm
    },
    "bounds": {
        **given_the_operator(
            reductions.of_a_scalar,
            "index_select squeeze.dims squeeze_copy.dim squeeze_copy.dims sum.dim_IntList",
        ),
        **given_the_operator(elementwise.broadcast, "clamp_min(_).Tensor clamp_max(_).Tensor"),
        **{
            path: or_a_scalar(partial(scattering.with_own_index, overload(path)))
            for path in ("index_add(_)", "index_copy(_)", "index_fill(_).int_Scalar")
        },
        "index_fill(_).int_Tensor": or_a_scalar(scattering.index_fill),
        "slice.Tensor": indexing.clamped_slice,
        "reflection_pad1d reflection_pad2d reflection_pad3d": partial(resizing.cropping_pad, True),
        "replication_pad1d replication_pad2d replication_pad3d": partial(
            resizing.cropping_pad, False
        ),
    },
    "on-host": {
        **given_the_operator(linalg.batch_on_the_host, "_linalg_svd"),
        **given_the_operator(linalg.made_on_the_host, "linspace logspace"),
        "abs": linalg.magnitude,
        **given_the_operator(linalg.on_the_host, "as_strided_scatter __rshift__.Tensor"),
    },
    "complex128": {"complex _fft_r2c polar view_as_complex": linalg.refuse_complex128},
    "elu-gradient": formulas(elementwise, "celu(_) elu(_) selu(_)"),
    "weight-norm": {"_weight_norm": normalization.weight_norm},
    "promotion": {
        **given_the_operator(elementwise.promoted, "addcdiv(_) addcmul(_) asin"),
        **given_the_operator(reductions.cast_first, "mean mean.dim"),
        **given_the_operator(elementwise.broadcast, "fmod.Tensor remainder.Tensor"),
        **given_the_operator(elementwise.of_one_dtype, "maximum minimum"),
        "where.self": elementwise.promoted_where,
    },
    "inverse": {"linalg_inv_ex": linalg.inverse},
    "non-finite": {
        **given_the_operator(reductions.position, "argmax argmin"),
        **formulas(elementwise, "log_sigmoid"),
        "clamp(_) clamp_min(_)": elementwise.clamp,
        "clamp_max(_)": lambda x, max: elementwise.clamp(x, None, max),
        "linalg_vector_norm": reductions.vector_norm,
        "logsumexp": reductions.logsumexp,
        "sort": partial(sorting.unstable, sorting.sort_as_numbers),
        "sort.stable": sorting.sort_as_numbers,
        "max": lambda x: x.amax(),
        "min": lambda x: x.amin(),
        "max.dim": or_a_scalar(partial(sorting.extreme_with_index, aten.max.dim)),
        "min.dim": or_a_scalar(partial(sorting.extreme_with_index, aten.min.dim)),
    },
    "integer-division": {
        "floor_divide div(_).Tensor_mode": elementwise.integer_division,
        "__rshift__.Scalar": lambda x, bits: x.div(2**bits, rounding_mode="floor"),
        "floor_divide_.Tensor": in_place(elementwise.integer_division),
    },
    "on-device": {
        **formulas(elementwise, "angle"),
        "addmm(_)": linalg.scaled_addmm,
        "_cdist_forward": reductions.distances,
        "cumprod": reductions.cumprod,
        "einsum": linalg.einsum,
        "glu": elementwise.glu,
        "index_put(_)": scattering.put_by_mask,
        "linalg_solve_triangular": linalg.solve_triangular,
        "scatter_reduce(_).two": or_a_scalar(scattering.scatter_reduce),
    },
}
_CEREBRAS: dict[str, dict[str, Function]] = {
    "whole-floats": given_the_operator(
        operands.of_integers, "add.Scalar div.Scalar floor_divide fmod.Scalar mul.Scalar sub.Scalar"
    ),
    "triangles": {
        "triu(_)": partial(indexing.triangle, True),
        "tril(_)": partial(indexing.triangle, False),
    },
    "near-zero": {
        **formulas(elementwise, "acos(_) asin(_) atan(_) expm1(_) log1p(_) sinh(_)"),
    },
    "distances": {"cdist": reductions.distances},
    "look-up": {
        "index.Tensor _unsafe_index.Tensor": indexing.look_up,
        "index_select": indexing.index_select,
        "take": indexing.take,
    },
    "indexed-assignment": {
        "index_add(_)": scattering.index_add,
        "index_copy(_)": or_a_scalar(scattering.index_copy),
        "index_fill(_).int_Scalar index_fill(_).int_Tensor": or_a_scalar(scattering.index_fill),
        "index_put(_)": scattering.index_put,
        "max_unpool2d max_unpool3d": scattering.max_unpool,
        "put(_)": scattering.put,
        "scatter_reduce(_).two": or_a_scalar(scattering.scatter_by_sorting),
    },
    "conv1d": {
        "conv1d": partial(convolution.as_2d, aten.conv2d.default),
        "conv1d.padding": partial(convolution.as_2d, aten.conv2d.padding),
        "conv_transpose1d": partial(convolution.as_2d, aten.conv_transpose2d.input),
    },
    "grouped-convolution": {
        **given_the_operator(convolution.grouped, "conv2d conv2d.padding conv3d conv3d.padding"),
        **given_the_operator(
            convolution.grouped_transposed, "conv_transpose2d.input conv_transpose3d.input"
        ),
    },
    "adaptive-pool": {
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": pooling.adaptive_avg_pool
    },
    "batch-norm": {"batch_norm": normalization.batch_norm},
    "group-norm": {
        "group_norm": normalization.group_norm,
        "instance_norm": normalization.instance_norm,
    },
    "activations": {
        **formulas(elementwise, "celu(_) elu(_) hardshrink hardsigmoid(_) softshrink"),
        "prelu": elementwise.prelu,
    },
    "pad": {
        "constant_pad_nd": resizing.constant_pad,
        "reflection_pad1d reflection_pad2d reflection_pad3d": partial(resizing.pad, True),
        "replication_pad1d replication_pad2d replication_pad3d": partial(resizing.pad, False),
    },
    "repeat": {"repeat": indexing.repeat},
    "roll": {"roll": indexing.roll},
    "broadcast": {
        **given_the_operator(
            elementwise.broadcast,
            "atan2(_) clamp_max(_).Tensor clamp_min(_).Tensor floor_divide maximum minimum "
            "pow.Tensor_Tensor relu(_) tanh threshold(_)",
        ),
        "masked_fill.Scalar masked_fill(_).Tensor": wafer.masked_fill,
        "copy_": wafer.copy,
        "where.self": wafer.where,
    },
    "in-place": {
        f"{name}_": in_place(getattr(aten, name).default)
        for name in ("acosh", "cosh", "hardswish", "log10", "log2", "tan")
    },
    "forms": {
        "ceil floor round": lambda x: NotImplemented if x.is_floating_point() else x.clone(),
        **given_the_operator(
            reductions.of_a_scalar, "argmax argmin max.dim min.dim sort transpose.int"
        ),
        **given_the_operator(wafer.reduction, "mean.dim sum.dim_IntList"),
        **given_the_operator(reductions.over_dimensions, "all.dims any.dims"),
        **given_the_operator(
            wafer.integer_bits,
            "bitwise_and(_).Tensor bitwise_or(_).Tensor bitwise_xor(_).Tensor bitwise_not(_)",
        ),
        **given_the_operator(
            elementwise.with_a_number,
            "bitwise_and(_).Scalar bitwise_or(_).Scalar bitwise_xor(_).Scalar",
        ),
        "linalg_vector_norm": wafer.vector_norm,
        "stack": wafer.stack,
        "rsub.Tensor": wafer.rsub,
        "sort.stable": sorting.sort,
        "argsort.stable": sorting.argsort,
    },
    "missing": {
        **torchs("smooth_l1_loss"),
        **formulas(elementwise, "asinh(_) atanh(_) frac(_) lerp(_).Scalar lerp(_).Tensor"),
        **formulas(elementwise, "trunc(_)", keeps_integers=True),
        **formulas(special, "erfc(_) erfinv(_)"),
        "_foreach_lerp.List _foreach_lerp.Scalar": partial(wafer.for_each, torch.lerp, False),
        "_foreach_lerp_.List _foreach_lerp_.Scalar": partial(wafer.for_each, Tensor.lerp_, True),
        "__lshift__.Scalar __lshift__.Tensor bitwise_left_shift(_).Tensor": partial(
            wafer.shift, True
        ),
        "__rshift__.Scalar __rshift__.Tensor bitwise_right_shift(_).Tensor": partial(
            wafer.shift, False
        ),
        "addr(_)": partial(linalg.plus_product, torch.outer),
        "binary_cross_entropy": losses.binary_cross_entropy,
        "diag_embed": indexing.diag_embed,
        "linalg_solve_triangular": linalg.substitution,
        "linspace": wafer.linspace,
        "logspace": elementwise.logspace,
        "mv": linalg.matrix_vector,
        "nan_to_num(_)": elementwise.nan_to_num,
        "soft_margin_loss": losses.soft_margin_loss,
        "std_mean.correction": partial(reductions.with_mean, torch.std),
        "trace": lambda x: x.diagonal().sum(),
        "var_mean.correction": partial(reductions.with_mean, torch.var),
    },
}


@functools.cache
def rewrites(vendor: str) -> list[Rewrite]:
    """Those that `vendor` needs."""
    return [*listed({XLA: _XLA, CEREBRAS: _CEREBRAS}[vendor]), *listed(_BOTH)]


def lacking_operators() -> set[str]:
    """Those that a vendor has in no form."""
    whole = ("elementwise", "special", "statistics", "products", "missing")
    return {op_info(rewrite.op).name for rewrite in rewrites(CEREBRAS) if rewrite.name in whole}
