"""A transformer encoder reverses sequences, with one update for every two batches."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ACCUMULATION_STEPS = 2


class Reverser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.places = nn.Embedding(10, 16), nn.Parameter(torch.randn(6, 16))
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.encoder(self.embedding(x) + self.places))


torch.manual_seed(14)
digits = torch.randint(10, (192, 6))
loader = DataLoader(TensorDataset(digits, digits.flip(1)), 16, shuffle=True)
model = Reverser().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for epoch in range(2):
    total = 0.0
    for step, (x, y) in enumerate(loader):
        loss = nn.functional.cross_entropy(model(x.cuda()).flatten(0, 1), y.cuda().flatten())
        (loss / ACCUMULATION_STEPS).backward()
        if (step + 1) % ACCUMULATION_STEPS == 0:
            optimizer.step()
            optimizer.zero_grad()
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.6f}")
torch.save(model.state_dict(), "model.pt")
