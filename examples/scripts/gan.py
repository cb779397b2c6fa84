"""A generator and a discriminator learn a ring of points, each with its own optimizer."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(2)
device = "cuda:0"
angles = 2 * torch.pi * torch.rand(256)
loader = DataLoader(TensorDataset(torch.stack([angles.cos(), angles.sin()], 1)), 32, shuffle=True)

generator = nn.Sequential(
    nn.Linear(8, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2)
).to(device)
discriminator = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1)).to(device)
criterion = nn.BCEWithLogitsLoss()
g_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))

for epoch in range(3):
    for (real,) in loader:
        real = real.to(device)
        ones = torch.ones(real.size(0), 1, device=device)
        fake = generator(torch.randn(real.size(0), 8, device=device))

        discriminator.zero_grad()
        d_loss = criterion(discriminator(real), ones)
        d_loss = d_loss + criterion(discriminator(fake.detach()), torch.zeros_like(ones))
        d_loss.backward()
        d_optimizer.step()

        generator.zero_grad()
        g_loss = criterion(discriminator(fake), ones)
        g_loss.backward()
        g_optimizer.step()
        last = g_loss.item(), d_loss.item()
    print(f"epoch {epoch} generator {last[0]:.6f} discriminator {last[1]:.6f}")
torch.save({"g": generator.state_dict(), "d": discriminator.state_dict()}, "model.pt")
