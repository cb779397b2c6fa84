"""An LSTM predicts the next value of a wave, and halves its rate when validation stalls."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split


class Windows(Dataset):
    def __init__(self, series, length=6):
        self.series, self.length = series.astype(np.float32), length

    def __len__(self):
        return len(self.series) - self.length

    def __getitem__(self, index):
        return self.series[index : index + self.length, None], self.series[index + self.length]


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, x):
        first = torch.zeros(1, x.size(0), 16, device=x.device)
        outputs, _ = self.lstm(x, (first, first))
        return self.head(outputs[:, -1]).squeeze(1)


@torch.no_grad()
def validate(model, loader):
    return np.mean([criterion(model(x.cuda()), y.cuda()).item() for x, y in loader])


torch.manual_seed(11)
train, held_out = random_split(Windows(np.sin(np.arange(166) / 3)), [128, 32])
train_loader, held_out_loader = DataLoader(train, 16, shuffle=True), DataLoader(held_out, 16)
model, criterion = Forecaster().cuda(), nn.MSELoss()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, threshold=0.6)
for epoch in range(3):
    for x, y in train_loader:
        optimizer.zero_grad()
        criterion(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
    scheduler.step(error := validate(model, held_out_loader))
    print(f"epoch {epoch} lr {optimizer.param_groups[0]['lr']} error {error:.6f}")
torch.save(model.state_dict(), "model.pt")
