"""A denoising diffusion model of two clusters, with an average of its weights."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(5)
device, timesteps = torch.device("cuda"), 50
points = 0.2 * torch.randn(512, 2) + 2 * torch.randint(2, (512, 1)) - 1
levels = torch.cumprod(1 - torch.linspace(1e-3, 0.2, timesteps), 0).to(device)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.first = nn.Embedding(timesteps, 32), nn.Linear(2, 32)
        self.rest = nn.Sequential(nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 2))

    def forward(self, x, t):
        return self.rest(self.first(x) + self.time(t))


model = Denoiser()
average = copy.deepcopy(model).requires_grad_(False).to(device)
model = model.to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for epoch in range(3):
    total = 0.0
    for x in DataLoader(points, 64, shuffle=True):
        x = x.to(device)
        t, noise = torch.randint(0, timesteps, (len(x),), device=device), torch.randn_like(x)
        level = levels[t].unsqueeze(1)
        loss = F.mse_loss(model(level.sqrt() * x + (1 - level).sqrt() * noise, t), noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.mul_(0.9).add_(fast, alpha=0.1)
        total += loss.item() * len(x)
    print(f"epoch {epoch} loss {total / len(points):.6f}")
torch.save({"model": model.state_dict(), "average": average.state_dict()}, "model.pt")
