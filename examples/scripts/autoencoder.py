"""An autoencoder under `torch.compile`."""

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(12)
torch.set_float32_matmul_precision("highest")
signals = torch.randn(192, 3) @ torch.randn(3, 20)
loader = DataLoader(signals, batch_size=32, shuffle=True, drop_last=True)
model = nn.Sequential(nn.Linear(20, 4), nn.Tanh(), nn.Linear(4, 20)).to("cuda")
model = torch.compile(model)
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)

for epoch in range(3):
    total = 0.0
    for x in loader:
        x = x.to("cuda")
        loss = nn.functional.mse_loss(model(x), x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.6f}")
torch.save(model.state_dict(), "model.pt")
