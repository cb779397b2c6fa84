"""Fine-tune GPT-2 on a text file, on any backend, and resume on any other.

python examples/finetune_gpt2.py book.txt --steps 50 --save run
python examples/finetune_gpt2.py book.txt --steps 100 --resume run --backend xla
"""

import argparse
import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import samestep as ss


def make_loader(tokens, args, first_step):
    """Random passages. A step's batch depends only on its number, so a resumed run goes on."""
    passages = tokens.unfold(0, args.context + 1, 1)
    picks = [
        torch.randint(
            len(passages), (args.batch_size,), generator=torch.Generator().manual_seed(step)
        ).tolist()
        for step in range(first_step, args.steps)
    ]
    return DataLoader(passages, batch_sampler=picks)


def load_model(name):
    # Each backend draws its own random numbers, so dropout would part their losses.
    return GPT2LMHeadModel.from_pretrained(
        name, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0, attn_implementation="eager"
    ).train()


def finetune(backend, tokens, args):
    """Train up to step `args.steps` on one rank, and return the losses."""
    model = backend.prepare(load_model(args.model))  # the head stays tied to the embedding
    optimizer = ss.AdamW(
        model.named_parameters(),
        lr=ss.schedules.warmup(args.lr, steps=10),
        max_grad_norm=1.0,
        backend=backend,
    )
    progress, losses = {"step": 0}, []
    if args.resume:
        ss.load(args.resume, model=model, optimizer=optimizer, progress=progress)

    @backend.step
    def train_step(passages):
        logits = model(passages[:, :-1], use_cache=False).logits
        loss = F.cross_entropy(logits.flatten(0, 1), passages[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return backend.all_reduce(loss, "mean")

    def log(loss):
        progress["step"] += 1
        losses.append(loss.item())
        if backend.rank == 0:
            print(f"step {progress['step']}: loss {losses[-1]:.6f}", flush=True)

    loader = functools.partial(make_loader, tokens, args, progress["step"])
    for passages in backend.batches(loader, steps=max(args.steps - progress["step"], 0)):
        backend.on_host(log, train_step(passages))

    if args.save:
        ss.save(args.save, model=model, optimizer=optimizer, progress=progress)
    if backend.rank == 0:
        print(f"{backend.name} on {backend.device_name}, evidence: {backend.evidence}")
    return losses


def read_tokens(args):
    """The whole text as one vector of token ids."""
    longest = GPT2Config.from_pretrained(args.model).n_positions
    if args.context > longest:
        raise ValueError(f"{args.model} reads {longest} tokens at most. Lower --context.")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.text.read_text(encoding="utf-8"), verbose=False).input_ids
    if len(ids) <= args.context:
        raise ValueError(f"{args.text} has only {len(ids)} tokens. Lower --context, or add text.")
    return torch.tensor(ids)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    ss.add_arguments(parser)
    for flag, kind, default, about in [
        ("--model", str, "distilbert/distilgpt2", "a GPT-2 on the Hugging Face hub, or a folder"),
        ("--ranks", positive, 1, "local ranks to start"),
        ("--steps", positive, 100, "the step to stop at, counting those resumed"),
        ("--batch-size", positive, 4, "passages in a global batch"),
        ("--context", positive, 128, "tokens in a passage"),
        ("--lr", float, 5e-5, "the learning rate after warm-up"),
    ]:
        parser.add_argument(flag, type=kind, default=default, help=f"{about} (default: {default})")
    parser.add_argument("--save", metavar="FOLDER", help="write a checkpoint at the end")
    parser.add_argument("--resume", metavar="FOLDER", help="continue from a checkpoint")
    return parser


def main():
    parser = make_parser()
    args = parser.parse_args()
    try:
        ss.launch(finetune, args.backend, args.ranks, args=(read_tokens(args), args))
    except (OSError, ValueError, ss.SetupError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
