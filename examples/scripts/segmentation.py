"""A small U-Net finds discs in noisy pictures, which the dataset flips at random."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Discs(Dataset):
    def __init__(self, count):
        grid, centres = torch.arange(8.0), 8 * torch.rand(2, count, 1, 1, 1)
        self.masks = ((grid - centres[0]) ** 2 + (grid[:, None] - centres[1]) ** 2 < 8).float()
        self.images = self.masks + 0.5 * torch.randn_like(self.masks)

    def __len__(self):
        return len(self.masks)

    def __getitem__(self, index):
        image, mask = self.images[index], self.masks[index]
        if random.random() < 0.5:
            image, mask = image.flip(2), mask.flip(2)
        return {"image": image, "mask": mask}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 8, 3, padding=1)
        self.down = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU())
        self.up, self.last = nn.ConvTranspose2d(8, 8, 2, stride=2), nn.Conv2d(16, 1, 1)

    def forward(self, x):
        skip = F.silu(self.first(x))
        return self.last(torch.cat([skip, self.up(self.down(skip))], 1))


random.seed(15)
torch.manual_seed(15)
device = torch.device("cuda")
loader, model = DataLoader(Discs(96), 16, shuffle=True), UNet().to(device=device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, amsgrad=True)
for epoch in range(2):
    total = 0.0
    for batch in loader:
        masks, logits = batch["mask"].to(device), model(batch["image"].to(device))
        overlap, both = (
            (logits.sigmoid() * masks).sum((2, 3)),
            (logits.sigmoid() + masks).sum((2, 3)),
        )
        loss = F.binary_cross_entropy_with_logits(logits, masks) + 1 - (2 * overlap / both).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.6f}")
torch.save(model.state_dict(), "model.pt")
