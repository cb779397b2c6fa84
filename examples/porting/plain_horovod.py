"""Learn to tell the quadrant of a point."""

import horovod.torch as hvd
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

hvd.init()
device = torch.device(f"cuda:{hvd.local_rank()}" if torch.cuda.is_available() else "cpu")

torch.manual_seed(0)
points = torch.randn(512, 2)
dataset = TensorDataset(points, (points[:, 0] > 0) * 2 + (points[:, 1] > 0))
sampler = DistributedSampler(dataset, hvd.size(), hvd.rank())
loader = DataLoader(dataset, batch_size=64 // hvd.size(), sampler=sampler)

net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 4))
model = net.to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7)

for epoch in range(4):
    sampler.set_epoch(epoch)
    total = 0.0
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        with optimizer.skip_synchronize():
            optimizer.step()
        total += loss.item()
    scheduler.step()
    print(f"epoch {epoch}: loss {total / len(loader):.6f}")
