"""Fine-tunes BERT on padded sentences with a warm-up, and saves it with `save_pretrained`."""

import argparse

import torch
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup

parser = argparse.ArgumentParser()
parser.add_argument("--dropout", type=float, default=0.1)
args = parser.parse_args()
torch.manual_seed(10)
device = torch.device("cuda") if torch.cuda.is_available() else torch.device("cpu")

examples = []
for length, label in zip(torch.randint(4, 12, (64,)), torch.randint(2, (64,)), strict=True):
    mask = (torch.arange(12) < length).long()
    words = (torch.randint(1, 20, (12,)) + 20 * label) * mask
    examples.append({"input_ids": words, "attention_mask": mask, "labels": label})
loader = DataLoader(examples, batch_size=8, shuffle=True)

config = BertConfig(
    40, 32, 2, 4, 64, "gelu", args.dropout, args.dropout, max_position_embeddings=16
)
model = BertForSequenceClassification(config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = get_linear_schedule_with_warmup(optimizer, 4, 2 * len(loader))
progress = tqdm(range(2 * len(loader)))
model.train()
for epoch in range(2):
    total = 0.0
    for batch in loader:
        loss = model(**{name: value.to(device) for name, value in batch.items()}).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        total += loss.item()
        progress.update(1)
    print(f"epoch {epoch} loss {total / len(loader):.6f}")
model.save_pretrained("model")
