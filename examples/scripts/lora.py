"""Fine-tunes low-rank adapters on a frozen Llama, and saves only those."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM


class LoRA(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.lora_a = nn.Parameter(torch.randn(rank, base.in_features) / base.in_features**0.5)
        self.lora_b = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x):
        return self.base(x) + 2 * (x @ self.lora_a.T @ self.lora_b.T)


torch.manual_seed(4)
config = LlamaConfig(64, 32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(config).requires_grad_(False)
for layer in model.model.layers:
    attention = layer.self_attn
    attention.q_proj, attention.v_proj = LoRA(attention.q_proj), LoRA(attention.v_proj)
model.cuda().train()

counting = (torch.randint(64, (64, 1)) + torch.arange(12)) % 64
loader = DataLoader([{"input_ids": row, "labels": row} for row in counting], 8, shuffle=True)
optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=2e-3)
for epoch in range(2):
    losses = []
    for batch in loader:
        loss = model(**{name: value.cuda() for name, value in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"epoch {epoch} loss {sum(losses) / len(losses):.6f}")
torch.save({k: v for k, v in model.state_dict().items() if "lora_" in k}, "model.pt")
