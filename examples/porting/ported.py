"""Learn to tell the quadrant of a point."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep as ss

backend = ss.get_backend()

torch.manual_seed(0)
points = torch.randn(512, 2)
dataset = TensorDataset(points, (points[:, 0] > 0) * 2 + (points[:, 1] > 0))
loader = DataLoader(dataset, batch_size=64, shuffle=True)

net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 4))
model = backend.prepare(net)
optimizer = ss.AdamW(model.parameters(), lr=0.05, backend=backend)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7)

for epoch in range(4):
    total = 0.0
    for x, y in backend.batches(loader):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        total += loss.item()
    scheduler.step()
    print(f"epoch {epoch}: loss {total / len(loader):.6f}")
