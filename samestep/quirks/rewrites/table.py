"""Every rewrite, with the vendors that need it. docs/checking.md gives the reasons."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.quirks.findings import CEREBRAS, XLA
from samestep.quirks.rewrites import elementwise, indexing, linalg, pooling, reductions, wafer

Function = Callable[..., Any]


class Rewrite(NamedTuple):
    """One overload's rewrite. Several may share a name, if they cure one fault.

    Attributes:
        function: takes the overload's arguments and gives its result, or `NotImplemented` to
            leave the call to the vendor. Any call that it makes of the same overload is left so.
    """

    name: str
    op: Any
    function: Function


def _overload(path: str) -> Any:
    name, _, overload = path.replace("(_)", "").partition(".")
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def _given_the_operator(function: Function, paths: str) -> dict[str, Function]:
    return {path: partial(function, _overload(path)) for path in paths.split()}


def _torchs(paths: str) -> dict[str, Function]:
    """torch's own decompositions, of those that end in operators with gradients."""

    def decomposed(op: Any, *args: Any, **kwargs: Any) -> Any:
        from torch._decomp import decomposition_table  # which takes a second

        return decomposition_table[op](*args, **kwargs)

    return _given_the_operator(decomposed, paths)


def _in_place(function: Function) -> Function:
    def rewrite(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = function(x.clone(), *args, **kwargs)  # autograd may need the old values
        return result if result is NotImplemented else x.copy_(result)

    return rewrite


# A key lists overloads. With "(_)", the rewrite serves the in-place form too.
_BOTH: dict[str, dict[str, Function]] = {
    "pooling": {
        "avg_pool2d": partial(pooling.avg_pool, 2),
        "avg_pool3d": partial(pooling.avg_pool, 3),
        "_adaptive_avg_pool2d _adaptive_avg_pool3d": pooling.adaptive_avg_pool,
        "max_pool2d": partial(pooling.max_pool, 2),
        "max_pool3d": partial(pooling.max_pool, 3),
        "max_pool2d_with_indices": partial(pooling.max_pool_with_indices, 2),
        "max_pool3d_with_indices": partial(pooling.max_pool_with_indices, 3),
    },
    "pixel-shuffle": {"pixel_shuffle": pooling.pixel_shuffle},
    "extremes": _given_the_operator(reductions.extreme, "amax amin"),
    "count-bools": {
        **_given_the_operator(reductions.cumsum, "cumsum"),
        "count_nonzero count_nonzero.dim_IntList": reductions.count_nonzero,
    },
    "norms": {
        "norm.Scalar norm.ScalarOpt_dim": reductions.vector_norm,
        "_pdist_forward": reductions.pairwise_distances,
    },
    "diagonal": {
        **_given_the_operator(indexing.diagonal, "diagonal diagonal_copy"),
        "diagonal_scatter": indexing.diagonal_scatter,
        "diagonal_backward": indexing.diagonal_backward,
    },
    "search": {
        "searchsorted.Tensor searchsorted.Scalar": indexing.searchsorted,
        "bucketize.Tensor bucketize.Scalar": indexing.bucketize,
    },
    "scatter": {
        "masked_scatter(_)": indexing.masked_scatter,
        "scatter_reduce(_).two": indexing.scatter_reduce,
        "embedding_bag embedding_bag.padding_idx": indexing.embedding_bag,
    },
    "scalars": {
        **_given_the_operator(
            reductions.of_a_scalar,
            "all.dim any.dim cumprod _log_softmax max.dim min.dim prod.dim_int "
            "scatter.src scatter.value scatter_add _softmax sort squeeze.dim topk",
        ),
        "gather": indexing.gather,
        "nll_loss_forward": reductions.nll_loss,
    },
    "decompositions": _torchs("_chunk_cat grid_sampler_2d huber_loss upsample_bicubic2d"),
}
# Every call of these passes through Python, in every step. That rules out `sum` and `addmm`.
_XLA: dict[str, dict[str, Function]] = {
    "running-variance": {"native_batch_norm _native_batch_norm_legit": reductions.batch_norm},
    "elu-gradient": {"elu(_)": elementwise.elu, "celu(_)": elementwise.celu},
    "bounds": {
        **_given_the_operator(
            reductions.of_a_scalar,
            "cummax index_add(_) index_copy index_fill.int_Scalar index_select mean.dim "
            "sort.stable",
        ),
        **_given_the_operator(elementwise.broadcast, "clamp_min(_).Tensor clamp_max(_).Tensor"),
        "slice.Tensor": indexing.clamped_slice,
        "reflection_pad1d reflection_pad2d reflection_pad3d": partial(pooling.cropping_pad, True),
        "replication_pad1d replication_pad2d replication_pad3d": partial(
            pooling.cropping_pad, False
        ),
    },
    "on-host": {
        **_given_the_operator(linalg.batch_on_the_host, "_linalg_svd"),
        **_given_the_operator(linalg.on_the_host, "as_strided_scatter __rshift__.Tensor"),
    },
    "inverse": {"linalg_inv_ex": linalg.inverse},
    "non-finite": {
        "logsumexp": reductions.logsumexp,
        **_given_the_operator(reductions.position, "argmax argmin"),
    },
    "integer-division": {
        "floor_divide div(_).Tensor_mode": elementwise.integer_division,
        "floor_divide_.Tensor": _in_place(elementwise.integer_division),
    },
    "bias-gradient": {"convolution": reductions.convolution},
    "exponential": {"exponential_": elementwise.exponential},
    "on-device": {
        "_cdist_forward": reductions.distances,
        "glu": elementwise.glu,
        "index_put(_)": indexing.put_by_mask,
    },
}
_CEREBRAS: dict[str, dict[str, Function]] = {
    "triangles": {
        "triu(_)": partial(indexing.triangle, True),
        "tril(_)": partial(indexing.triangle, False),
    },
    "near-zero": {"log1p(_)": elementwise.log1p, "expm1(_)": elementwise.expm1},
    "look-up": {
        "index.Tensor _unsafe_index.Tensor": wafer.look_up,
        "index_select": wafer.index_select,
    },
    "indexed-assignment": {"index_put(_)": wafer.put, "index_add(_)": wafer.index_add},
    "distances": {"cdist": reductions.distances},
    "repeat": {"repeat": wafer.repeat},
    "batch-norm": {"batch_norm": wafer.batch_norm},
    "missing": {
        **_torchs("smooth_l1_loss"),
        **_given_the_operator(reductions.of_a_scalar, "argmax argmin sum.dim_IntList mean.dim"),
        **_given_the_operator(wafer.over_dimensions, "all.dims any.dims"),
        **_given_the_operator(
            wafer.integer_bits,
            "bitwise_and(_).Tensor bitwise_or(_).Tensor bitwise_xor(_).Tensor bitwise_not(_)",
        ),
        "adaptive_avg_pool2d": wafer.unbatched_adaptive_avg_pool,
        "argsort.stable": wafer.argsort,
        "binary_cross_entropy": wafer.binary_cross_entropy,
        "conv_transpose2d.input": wafer.conv_transpose2d,
        "diag_embed": wafer.diag_embed,
        "linalg_vector_norm": reductions.vector_norm,
        "mv": wafer.matrix_vector,
        "nan_to_num(_)": wafer.nan_to_num,
        "rsub.Tensor": wafer.rsub,
        "sort.stable": wafer.sort,
    },
}


@functools.cache
def rewrites(vendor: str) -> list[Rewrite]:
    """Those that `vendor` needs."""
    return list(_listed(_BOTH | {XLA: _XLA, CEREBRAS: _CEREBRAS}[vendor]))


def _listed(table: dict[str, dict[str, Function]]) -> Iterator[Rewrite]:
    for name, functions in table.items():
        for paths, function in functions.items():
            for path in paths.split():
                yield Rewrite(name, _overload(path), function)
                if "(_)" in path:
                    yield Rewrite(name, _overload(path.replace("(_)", "_")), _in_place(function))
