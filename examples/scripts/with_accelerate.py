"""A loop under Accelerate, with accumulation and an evaluation."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

set_seed(18)
accelerator = Accelerator(gradient_accumulation_steps=2)
x = torch.randn(181, 8)
train, held_out = (TensorDataset(rows, rows[:, :3].argmax(1)) for rows in x.split(131))
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, 10)
model, optimizer, scheduler, train_loader, held_out_loader = accelerator.prepare(
    model, optimizer, scheduler, DataLoader(train, 16, shuffle=True), DataLoader(held_out, 16)
)

for epoch in range(2):
    for inputs, labels in train_loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    correct = 0
    for inputs, labels in held_out_loader:
        with torch.no_grad():
            predictions = model(inputs).argmax(1)
        correct += accelerator.gather_for_metrics(predictions == labels).sum().item()
    accelerator.print(f"epoch {epoch} accuracy {correct / len(held_out):.6f}")
accelerator.save(accelerator.unwrap_model(model).state_dict(), "model.pt")
