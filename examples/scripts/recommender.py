"""Matrix factorization of ratings, with a checkpoint of the model and its optimizer."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Factorization(nn.Module):
    def __init__(self, users, items, width=8):
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)
        self.offset = nn.Parameter(torch.zeros(1))
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.3)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1) + self.offset


torch.manual_seed(13)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
users, items = torch.randint(20, (320,)), torch.randint(30, (320,))
ratings = (torch.randn(20, 2) @ torch.randn(2, 30))[users, items] + 3
loader = DataLoader(TensorDataset(users, items, ratings), 40, shuffle=True)
model = Factorization(20, 30).to(device)
optimizer = torch.optim.NAdam(model.parameters(), lr=0.05, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)

for epoch in range(3):
    for batch in loader:
        user, item, rating = (column.to(device) for column in batch)
        loss = nn.functional.smooth_l1_loss(model(user, item), rating)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        last = loss.item()
    scheduler.step()
    torch.save({"epoch": epoch, "optimizer": optimizer.state_dict()}, "resume.pt")
    print(f"epoch {epoch} loss {last:.6f}")
torch.save(model.state_dict(), "model.pt")
