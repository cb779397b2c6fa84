"""Factories for `samestep compare`. A comment names each line that a fault is expected at."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import samestep as ss
from samestep.compat_tests.workloads import zoo


class Mixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, x: Tensor) -> Tensor:
        normal = self.norm(x)  # layer_norm
        query, key, value = self.project(normal).chunk(3, -1)  # linear
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)  # attention
        weights = (mixed @ value.mT).softmax(-1)  # softmax
        return x + F.gelu(weights @ x * 2)  # gelu


class Net(nn.Module):
    """Pictures and words, through many kinds of operator."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.words, self.mixer, self.head = nn.Embedding(11, 8), Mixer(), nn.Linear(8, 5)

    def forward(self, pictures: Tensor, words: Tensor) -> Tensor:
        x = self.conv(pictures)  # conv
        x = self.norm(x)  # batch_norm
        x = F.max_pool2d(F.silu(x), 2)  # pool
        x = F.interpolate(x, size=(2, 3), mode="bilinear")  # interpolate
        x = x.flatten(2).transpose(1, 2).contiguous()  # contiguous
        text = self.words(words)  # embedding
        text = text.cumsum(1)  # cumsum
        text = text.roll(1, 1)  # roll
        x = x + text.tanh()  # tanh
        x = F.dropout(x, 0.2, self.training)  # dropout
        x = self.mixer(x)
        spread = x.var(1)  # var
        return self.head(x.mean(1) + spread.sigmoid())  # head


def loss(model: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(model(*batch[:2]), batch[2])  # loss


def adamw(model: nn.Module, backend: ss.Backend) -> Any:  # update
    return ss.AdamW(model.named_parameters(), lr=0.01, backend=backend)


def planted() -> tuple[Any, ...]:
    batches = [
        (torch.randn(4, 3, 6, 6), torch.randint(11, (4, 6)), torch.randint(5, (4,)))
        for _ in range(4)
    ]
    return Net(), adamw, batches, loss


def unfused() -> tuple[Any, ...]:
    model, _, *rest = planted()
    return model, lambda model, backend: torch.optim.AdamW(model.parameters(), 0.01), *rest


# What torch_xla itself gets wrong


class Quirky(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.conv = name, nn.Conv2d(4, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        weights = torch.arange(1, 1 + (y := getattr(self, self.name)(self.conv(x))).numel())
        return (y.flatten() * weights.cos().to(y.device, y.dtype)).sum()

    def normalize(self, x: Tensor) -> Tensor:
        return torch.ops.aten.norm(x, torch.inf, [1], True) * x  # norm

    def amax(self, x: Tensor) -> Tensor:
        return x.amax() * x  # amax

    def pixel_shuffle(self, x: Tensor) -> Tensor:
        x = x.repeat(1, 9, 1, 1)
        return sum(F.pixel_shuffle(x, factor).flatten() for factor in (2, 3))  # pixel_shuffle

    def avg_pool(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 3, 2, 1, divisor_override=2, ceil_mode=True)  # avg_pool2d

    def diagonal(self, x: Tensor) -> Tensor:
        return x[0].diagonal(2, 0, 1)  # diagonal

    def elu(self, x: Tensor) -> Tensor:
        return F.elu(x, 0.5)  # elu

    def batch_norm(self, x: Tensor) -> Tensor:
        return F.batch_norm(x * 0.01 + 100, None, None, training=True)  # batch_norm

    def half_sum(self, x: Tensor) -> Tensor:
        return x.abs().repeat(4, 4, 1, 1).bfloat16().sum().float() * x  # sum


QUIRKS = [name for name in vars(Quirky) if not name.startswith(("_", "forward"))]


def _quirky(name: str) -> tuple[Any, ...]:
    return Quirky(name), _OPTIMIZERS["sgd"], list(torch.randn(2, 2, 4, 6, 6)), _own_loss


# Sound jobs


class Deep(nn.Module):
    """Twelve layers of torch's transformer, with ReLU and dropout."""

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
        self.embed, self.head = nn.Embedding(zoo.WORDS, 16), nn.Linear(16, zoo.WORDS)

    def forward(self, batch: zoo.Batch) -> Tensor:
        logits = self.head(self.encoder(self.embed(batch["tokens"])))
        return F.cross_entropy(logits.flatten(0, 1), batch["tags"].flatten())


class Tall(nn.Module):
    """Sixteen convolutions with batch norm, and no shortcut."""

    def __init__(self) -> None:
        super().__init__()
        blocks = ((nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(16))
        self.layers = nn.Sequential(*itertools.chain(*blocks), nn.Flatten(), nn.Linear(128, 11))

    def forward(self, batch: zoo.Batch) -> Tensor:
        return F.cross_entropy(self.layers(batch["picture"]), batch["label"])


def _own_loss(model: nn.Module, batch: Any) -> Tensor:
    return model(batch)


def _builder(cls: Any, **options: Any) -> Any:
    return lambda model, backend: cls(model.named_parameters(), backend=backend, **options)


_OPTIMIZERS = {
    "sgd": _builder(ss.SGD, lr=0.05, momentum=0.9),
    "adamw": _builder(ss.AdamW, lr=0.01),
    "sign": _builder(ss.SignSGD, lr=0.01),
    "topk": _builder(ss.DGCSGD, lr=0.05, momentum=0.9, compress_ratio=0.25),
}
_MODELS = zoo.ZOO | {"deep": Deep, "tall": Tall}
#: Each model in each dtype, under two optimizers.
HEALTHY = [
    f"{model}_{dtype}_{[*_OPTIMIZERS][(index + shift + 2 * turn) % 4]}"
    for index, model in enumerate(_MODELS)
    for shift, dtype in enumerate(("float32", "bfloat16"))
    for turn in range(2)
]


def _healthy(model: str, dtype: str, optimizer: str) -> tuple[Any, ...]:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor

    batches = [{key: cast(tensor) for key, tensor in b.items()} for b in zoo.batches(8)]
    return _MODELS[model]().to(getattr(torch, dtype)), _OPTIMIZERS[optimizer], batches, _own_loss


def gpt2(layers: int = 12, width: int = 768, words: int = 50257) -> tuple[Any, ...]:
    import transformers

    config = transformers.GPT2Config(words, n_layer=layers, n_embd=width, use_cache=False)
    batches = list(torch.randint(words, (2, 4, 128)))
    model = transformers.GPT2LMHeadModel(config).train()
    return model, adamw, batches, lambda model, tokens: model(tokens, labels=tokens).loss


globals().update({name: partial(_healthy, *name.split("_")) for name in HEALTHY})
globals().update({name: partial(_quirky, name) for name in QUIRKS})
shallow_gpt2, deep_gpt2 = (partial(gpt2, layers, 192, 256) for layers in (4, 40))
