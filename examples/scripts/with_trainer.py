"""Hugging Face's Trainer fits Llama to texts of unequal lengths, with accumulation."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed


def collate(texts):
    labels = pad_sequence(texts, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


set_seed(16)
texts = [(start + torch.arange(8 if start % 3 else 5)) % 50 for start in range(64)]
config = LlamaConfig(50, 32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4)
arguments = TrainingArguments(
    "output",
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    learning_rate=3e-3,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    load_best_model_at_end=True,
    remove_unused_columns=False,
    report_to="none",
)
trainer = Trainer(LlamaForCausalLM(config), arguments, collate, texts[:48], texts[48:])
trainer.train()
trainer.save_model("model")
print(f"held-out loss {trainer.evaluate()['eval_loss']:.6f}")
