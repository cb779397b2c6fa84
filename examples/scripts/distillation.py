"""A small student learns from a frozen teacher's soft targets, and from the labels."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(6)
device, temperature = "cuda" if torch.cuda.is_available() else "cpu", 2.0
teacher = nn.Sequential(nn.Linear(10, 64), nn.Tanh(), nn.Linear(64, 5)).eval()
features = 3 * torch.randn(256, 10)
loader = DataLoader(TensorDataset(features, teacher(features).argmax(1)), 32, shuffle=True)

teacher.to(device)
student = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 5)).to(device)
optimizer = torch.optim.RMSprop(student.parameters(), lr=3e-3)
for epoch in range(3):
    running = 0.0
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        with torch.no_grad():
            targets = F.softmax(teacher(x) / temperature, dim=1)
        logits = student(x)
        soft = F.kl_div(F.log_softmax(logits / temperature, 1), targets, reduction="batchmean")
        loss = 0.7 * temperature**2 * soft + 0.3 * F.cross_entropy(logits, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running += loss.item()
    print(f"epoch {epoch} loss {running / len(loader):.6f}")
torch.save(student.state_dict(), "model.pt")
