"""A Lightning module, with validation, clipping and a checkpoint."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))

    def training_step(self, batch, index):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


L.seed_everything(17)
x = torch.randn(201, 8)
train, held_out = (TensorDataset(rows, rows[:, :3].argmax(1)) for rows in x.split(137))
model = Classifier()
trainer = L.Trainer(accelerator="auto", max_epochs=3, gradient_clip_val=0.5, log_every_n_steps=2)
trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(held_out, 32))
print(f"held-out loss {trainer.callback_metrics['val_loss']:.6f}")
torch.save(model.state_dict(), "model.pt")
