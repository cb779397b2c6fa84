"""examples/finetune_gpt2.py on a tiny GPT-2, and the plain loop that it must follow."""

import torch
from transformers import GPT2LMHeadModel

from examples import finetune_gpt2
from tests.tiny_gpt2 import CONTEXT, save_tiny_gpt2

LR = 0.01


def write_job(folder):
    """Write a model and a text, and return the arguments that name them."""
    save_tiny_gpt2(folder / "model")
    (folder / "text").write_text(" ".join(f"{n} squared is {n * n}." for n in range(100)))
    return [folder / "text", "--model", folder / "model", "--context", CONTEXT, "--lr", LR]


def parse(*arguments):
    """What `finetune` takes after its backend."""
    args = finetune_gpt2.make_parser().parse_args(map(str, arguments))
    return finetune_gpt2.read_tokens(args), args


def plain_losses(job, steps):
    """The same batches through torch's optimizer, scheduler and clipping, in float64."""
    tokens, args = parse(*job, "--steps", steps)
    model = GPT2LMHeadModel.from_pretrained(args.model).double().eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, (t + 1) / 10))
    losses = []
    for passages in finetune_gpt2.make_loader(tokens, args, first_step=0):
        optimizer.zero_grad()
        chances = model(passages[:, :-1]).logits.log_softmax(-1)
        loss = -chances.gather(-1, passages[:, 1:, None]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses
