"""A convolutional network tells the direction of stripes, and is tested after each epoch."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm


def stripes(count):
    labels = torch.randint(4, (count,))
    angle = labels.view(-1, 1, 1) * torch.pi / 4
    across = torch.arange(12.0) * angle.cos() + torch.arange(12.0).view(-1, 1) * angle.sin()
    images = (across + 6 * torch.rand(count, 1, 1)).sin() + 0.7 * torch.randn(count, 12, 12)
    return TensorDataset(images.unsqueeze(1), labels)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm = nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8)
        self.conv2, self.head = nn.Conv2d(8, 16, 3), nn.Linear(16 * 3 * 3, 4)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.conv1(x))), 2)
        return self.head(F.relu(self.conv2(x)).flatten(1))


def accuracy(model, loader):
    model.eval()
    correct = 0
    with torch.no_grad():
        for images, labels in loader:
            images, labels = images.cuda(), labels.cuda()
            correct += (model(images).argmax(1) == labels).sum().item()
    return correct / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--out", default="model.pt")
    args = parser.parse_args()

    torch.manual_seed(0)
    train = DataLoader(stripes(320), 32, shuffle=True, num_workers=args.workers, drop_last=True)
    test = DataLoader(stripes(200), 50)
    model = Net().cuda()
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.7)

    for epoch in range(args.epochs):
        model.train()
        total = 0.0
        for images, labels in tqdm(train, leave=False):
            images, labels = images.cuda(), labels.cuda()
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
        scheduler.step()
        print(f"epoch {epoch} accuracy {accuracy(model, test):.3f} loss {total / len(train):.6f}")
    torch.save(model.state_dict(), args.out)


if __name__ == "__main__":
    main()
