"""Families from timm. Its `test_` models are its own small members of a family."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.families.family import CLASSES, PIXELS, ROWS, Batch, Family, WithLoss


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch["pixels"]), batch["labels"])


def _model(name: str, options: dict[str, Any]) -> nn.Module:
    import timm

    return WithLoss(timm.create_model(name, num_classes=CLASSES, **options), _loss)


def _batch(pixels: int) -> Batch:
    labels = torch.randint(CLASSES, (ROWS,))
    return {"pixels": torch.randn(ROWS, 3, pixels, pixels), "labels": labels}


def _family(kind: str, name: str, pixels: int = PIXELS, **options: Any) -> Family:
    return Family("timm", kind, partial(_model, name, options), partial(_batch, pixels))


_PATCHES = {"img_size": PIXELS, "embed_dim": 16, "depth": 1, "num_heads": 2}
_STAGES = {"depths": (1, 1), "num_heads": (2, 2)}

FAMILIES = {
    "timm-resnet": _family("convolutional", "test_resnet", 64),
    "timm-efficientnet": _family("convolutional", "test_efficientnet", 64),
    "timm-nfnet": _family("convolutional", "test_nfnet"),
    "timm-convnextv2": _family("convolutional", "convnextv2_atto", depths=(1,) * 4, dims=(8,) * 4),
    "timm-mambaout": _family("convolutional", "test_mambaout"),
    "timm-xcit": _family("encoder", "xcit_nano_12_p16_224", **_PATCHES),
    "timm-deit3": _family("encoder", "deit3_small_patch16_224", **_PATCHES),
    "timm-beit": _family("encoder", "beit_base_patch16_224", **_PATCHES),
    "timm-eva02": _family("encoder", "eva02_tiny_patch14_224", 28, **_PATCHES | {"img_size": 28}),
    "timm-cait": _family("encoder", "cait_xxs24_224", **_PATCHES),
    "timm-pvt_v2": _family(
        "encoder", "pvt_v2_b0", embed_dims=(8, 16), sr_ratios=(8, 4), mlp_ratios=(8, 8), **_STAGES
    ),
    "timm-swin": _family(
        "windowed",
        "swin_tiny_patch4_window7_224",
        56,
        img_size=56,
        drop_path_rate=0.0,
        embed_dim=8,
        depths=(2, 1),
        num_heads=(2, 2),
    ),
    "timm-densenet": _family("convolutional", "densenet121", block_config=(1, 1), growth_rate=8),
    "timm-maxvit": _family(
        "windowed", "maxvit_tiny_rw_224", 64, img_size=64, depths=(1, 1), embed_dim=(32, 32)
    ),
    "timm-twins": _family(
        "windowed",
        "twins_svt_small",
        56,
        img_size=56,
        embed_dims=(8, 16),
        mlp_ratios=(4, 4),
        wss=(7, 7),
        sr_ratios=(8, 4),
        depths=(2, 2),
        num_heads=(2, 2),
    ),
    # Held out.
    "timm-mobilenetv3": _family("convolutional", "mobilenetv3_small_050", 64),
    "timm-ghostnet": _family("convolutional", "ghostnet_050", 96, drop_rate=0.0),
    "timm-edgenext": _family("encoder", "edgenext_xx_small", 64, depths=(1, 2, 1, 1)),
    "timm-gmlp": _family("encoder", "gmlp_ti16_224", img_size=PIXELS),
}
