"""A residual network under autocast, with a loss scaler and clipping."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--no-amp", action="store_true")
args = parser.parse_args()
torch.manual_seed(8)
torch.backends.cudnn.benchmark = True


class Residual(nn.Sequential):
    def forward(self, x):
        return torch.relu(x + super().forward(x))


def convolution(inputs):
    return nn.Conv2d(inputs, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)


labels = torch.randint(3, (128,))
images = torch.randn(128, 3, 8, 8) + nn.functional.one_hot(labels).view(-1, 3, 1, 1)
loader = DataLoader(TensorDataset(images, labels), 16, shuffle=True, pin_memory=True)
block = Residual(*convolution(8), nn.ReLU(), *convolution(8))
model = nn.Sequential(
    *convolution(3), block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
).cuda()
criterion = nn.CrossEntropyLoss(label_smoothing=0.1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, nesterov=True)
scaler = torch.amp.GradScaler("cuda", enabled=not args.no_amp)

for epoch in range(2):
    total = 0.0
    for x, y in loader:
        x, y = x.cuda(non_blocking=True), y.cuda(non_blocking=True)
        with torch.autocast("cuda", enabled=not args.no_amp):
            loss = criterion(model(x), y)
        optimizer.zero_grad(set_to_none=True)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.6f}")
torch.save(model.state_dict(), "model.pt")
