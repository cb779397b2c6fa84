"""Families from diffusers, trained as its examples do. The noise comes with the batch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.families.family import ROWS, Batch, Family, WithLoss

SIZE, CHANNELS, TEXT = 8, 4, 16
Call = Callable[[nn.Module, Tensor, Batch], Tensor]


def _batch() -> Batch:
    images, noise = torch.randn(2, ROWS, CHANNELS, SIZE, SIZE)
    text, times = torch.randn(ROWS, 5, TEXT), torch.randint(1000, (ROWS,))
    return {"images": images, "noise": noise, "text": text, "times": times}


class _NoiseError:
    """The loss of a model that predicts the noise in an image."""

    def __init__(self, call: Call) -> None:
        from diffusers import DDPMScheduler

        self.call, self.scheduler = call, DDPMScheduler()

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        noisy = self.scheduler.add_noise(batch["images"], batch["noise"], batch["times"])
        return F.mse_loss(self.call(model, noisy, batch), batch["noise"])


def _family(kind: str, name: str, call: Call, **options: Any) -> Family:
    def build() -> nn.Module:
        import diffusers

        return WithLoss(getattr(diffusers, name)(**options), _NoiseError(call))

    return Family("diffusers", kind, build, _batch)


def _timed(model: nn.Module, x: Tensor, batch: Batch) -> Tensor:
    return model(x, batch["times"]).sample


def _prompted(model: nn.Module, x: Tensor, batch: Batch, **more: Any) -> Tensor:
    return model(x, timestep=batch["times"], encoder_hidden_states=batch["text"], **more).sample


def _pooled(model: nn.Module, x: Tensor, batch: Batch) -> Tensor:
    return _prompted(model, x, batch, pooled_projections=batch["text"].mean(1))


def _flux(model: nn.Module, x: Tensor, batch: Batch) -> Tensor:
    places = torch.arange(SIZE * SIZE, device=x.device).float()
    ids = {
        "img_ids": torch.stack([places * 0, (places / SIZE).floor(), places % SIZE], 1),
        "txt_ids": x.new_zeros(5, 3),
        "pooled_projections": batch["text"].mean(1),
    }
    batch = batch | {"times": batch["times"] / 1000}
    return _prompted(model, x.flatten(2).mT, batch, **ids).mT.reshape(x.shape)


def _reconstructed(model: nn.Module, x: Tensor, batch: Batch) -> Tensor:
    return model(x).sample


_ENDS = {"in_channels": CHANNELS, "out_channels": CHANNELS}
_BLOCKS = _ENDS | {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_CODER = _BLOCKS | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_LAYERS = _ENDS | {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
_TEXTS = {"joint_attention_dim": TEXT, "pooled_projection_dim": TEXT}

FAMILIES = {
    "unet": _family(
        "convolutional",
        "UNet2DModel",
        _timed,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **_BLOCKS,
    ),
    "conditional-unet": _family(
        "convolutional",
        "UNet2DConditionModel",
        _prompted,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=TEXT,
        attention_head_dim=2,
        **_BLOCKS,
    ),
    "vae": _family("autoencoder", "AutoencoderKL", _reconstructed, **_CODER),
    "vq-vae": _family("autoencoder", "VQModel", _reconstructed, **_CODER),
    "pixart": _family(
        "encoder",
        "PixArtTransformer2DModel",
        partial(_prompted, added_cond_kwargs={"resolution": None, "aspect_ratio": None}),
        sample_size=SIZE,
        cross_attention_dim=16,
        caption_channels=TEXT,
        **_LAYERS,
    ),
    "sd3": _family(
        "encoder", "SD3Transformer2DModel", _pooled, caption_projection_dim=16, **_LAYERS | _TEXTS
    ),
    "flux": _family(
        "encoder",
        "FluxTransformer2DModel",
        _flux,
        num_single_layers=1,
        axes_dims_rope=(2, 2, 4),
        **_LAYERS | _TEXTS,
    ),
    "sana": _family(
        "encoder",
        "SanaTransformer2DModel",
        _prompted,
        num_cross_attention_heads=2,
        cross_attention_head_dim=8,
        cross_attention_dim=16,
        caption_channels=TEXT,
        sample_size=SIZE,
        **_LAYERS,
    ),
    "tiny-vae": _family(
        "autoencoder",
        "AutoencoderTiny",
        _reconstructed,
        encoder_block_out_channels=(8, 8),
        decoder_block_out_channels=(8, 8),
        num_encoder_blocks=(1, 1),
        num_decoder_blocks=(1, 1),
        **_ENDS,
    ),
    # Held out.
    "auraflow": _family(
        "encoder",
        "AuraFlowTransformer2DModel",
        _prompted,
        sample_size=SIZE,
        num_mmdit_layers=1,
        num_single_dit_layers=1,
        num_attention_heads=2,
        attention_head_dim=8,
        joint_attention_dim=TEXT,
        caption_projection_dim=16,
        pos_embed_max_size=64,
        **_ENDS,
    ),
}
