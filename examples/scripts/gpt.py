"""A small GPT learns a text by its characters, from windows that it samples itself."""

import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(3)
device, block, width, steps = "cuda", 16, 32, 20
text = "the quick brown fox jumps over the lazy dog. " * 40
alphabet = sorted(set(text))
tokens = torch.tensor([alphabet.index(character) for character in text])


def get_batch():
    starts = torch.randint(len(tokens) - block, (8,))
    x = torch.stack([tokens[i : i + block] for i in starts])
    y = torch.stack([tokens[i + 1 : i + 1 + block] for i in starts])
    return x.to(device, non_blocking=True), y.to(device, non_blocking=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 128), nn.GELU(), nn.Linear(128, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).view(*x.shape[:2], 3, 4, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(len(alphabet), width), nn.Embedding(block, width)
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(width))
        self.head = nn.Linear(width, len(alphabet), bias=False)
        self.words.weight = self.head.weight

    def forward(self, x):
        places = torch.arange(x.size(1), device=x.device)
        return self.head(self.blocks(self.words(x) + self.places(places)))


model = GPT()
model.to(device)
groups = [
    {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

for step in range(steps):
    for group in optimizer.param_groups:
        group["lr"] = 3e-3 * (1 + math.cos(math.pi * step / steps)) / 2
    x, y = get_batch()
    loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    if step % 5 == 4:
        print(f"step {step} loss {loss.item():.6f}")
torch.save(model.state_dict(), "model.pt")
