"""Fine-tune a pretrained language model on a text file, on any backend, and resume on any other.

python examples/finetune.py book.txt --steps 50 --save run
python examples/finetune.py book.txt --steps 100 --resume run --backend xla
"""

import argparse
import contextlib
import re
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import samestep as ss

HELD_OUT_EVERY = 10  # paragraphs


def read_paragraphs(args):
    """Those to train on and those held out, each cut or padded to `args.context` tokens."""
    longest = getattr(AutoConfig.from_pretrained(args.model), "max_position_embeddings", None)
    if longest and args.context > longest:
        raise ValueError(f"{args.model} reads {longest} tokens at most. Lower --context.")
    tokenizer, examples = AutoTokenizer.from_pretrained(args.model), []
    for paragraph in re.split(r"\n\s*\n", args.text.read_text(encoding="utf-8")):
        ids = tokenizer(" ".join(paragraph.split()), verbose=False).input_ids[: args.context]
        if len(ids) > 1:  # the first token is never predicted
            real = torch.arange(args.context) < len(ids)
            padded = F.pad(torch.tensor(ids), (0, args.context - len(ids)))
            labels = padded.masked_fill(~real, -100)
            examples.append({"input_ids": padded, "attention_mask": real.long(), "labels": labels})
    held_out = examples[::HELD_OUT_EVERY]
    del examples[::HELD_OUT_EVERY]
    if len(examples) < args.batch_size:
        raise ValueError(
            f"{args.text} has {len(examples)} paragraphs to train on. Lower --batch-size, or add "
            "text, with blank lines between paragraphs."
        )
    return examples, held_out


def make_loader(examples, args):
    # A generator of its own gives a cluster's workers the same order too.
    generator = torch.Generator().manual_seed(args.seed)
    return DataLoader(examples, args.batch_size, shuffle=True, drop_last=True, generator=generator)


def load_model(args):
    config = AutoConfig.from_pretrained(args.model)
    for name, value in config.to_dict().items():
        if args.dropout is not None and name.endswith(("dropout", "pdrop")) and value is not None:
            setattr(config, name, args.dropout)
    return AutoModelForCausalLM.from_pretrained(args.model, config=config).float().train()


def targets(batch):
    """How many tokens each example has to predict."""
    return (batch["labels"][:, 1:] != -100).float().sum(1)


def finetune(backend, examples, held_out, args):
    """Train up to step `args.steps` on one rank. Returns the losses, and the held-out ones."""
    backend.seed(args.seed, portable=True)
    model = backend.prepare(load_model(args))
    optimizer = ss.AdamW(
        model.named_parameters(),
        lr=ss.schedules.warmup(args.lr, steps=10),
        accumulation_steps=args.accumulation,
        max_grad_norm=1.0,
        backend=backend,
    )
    ema = ss.EMA(model, args.ema) if args.ema else None
    precision = backend.autocast if args.bf16 else contextlib.nullcontext
    loader = partial(make_loader, examples, args)
    batches, losses, evaluations = backend.batches(loader, steps=0), [], []
    run = {"model": model, "optimizer": optimizer, "ema": ema, "backend": backend}
    if args.resume:
        ss.load(args.resume, batches=batches, **run)

    @backend.step
    def train_step(batch):
        total = 0
        chunks = [tensor.chunk(args.accumulation) for tensor in batch.values()]
        for columns in zip(*chunks, strict=True):
            part = dict(zip(batch, columns, strict=True))
            with precision():
                summed = model(**part).loss * targets(part).sum()
            loss = backend.global_mean(summed, targets(batch).sum())
            loss.backward()
            total = total + loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        if ema:
            ema.update()
        return total

    def score(batch):
        with precision():
            logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        logits, labels = logits[:, :-1].float(), batch["labels"][:, 1:]
        each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return each.view(labels.shape).sum(1), targets(batch)

    def log(record, label, loss):
        record.append(loss.item())
        if backend.rank == 0:
            print(f"step {batches.done}: {label} {record[-1]:.6f}", flush=True)

    # Cerebras can evaluate only between runs of `batches`, so each run ends where one is due.
    for stop in stops(batches.done, args):
        position, batches = batches.state_dict(), backend.batches(loader, steps=stop)
        batches.load_state_dict(position)
        for batch in batches:
            backend.on_host(partial(log, losses, "loss"), train_step(batch))
        if args.evaluate_every:
            with ema.applied() if ema else contextlib.nullcontext():
                sums, counts = backend.evaluate(
                    score, partial(DataLoader, held_out, args.batch_size)
                )
            backend.on_host(partial(log, evaluations, "held-out loss"), sums.sum() / counts.sum())
        if args.save:
            ss.save(args.save, batches=batches, **run)

    if backend.rank == 0:
        print(f"{backend.name} on {backend.device_name}, evidence: {backend.evidence}")
    return losses, evaluations


def stops(done, args):
    """The steps after which to evaluate and save."""
    every = args.evaluate_every or args.steps
    return [stop for stop in (*range(every, args.steps, every), args.steps) if stop > done]


def at_least(least):
    def number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return number


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file, with blank lines between paragraphs")
    ss.add_arguments(parser)
    for flag, kind, default, about in [
        ("--model", str, "HuggingFaceTB/SmolLM2-135M-Instruct", "a name on the hub, or a folder"),
        ("--ranks", at_least(1), 1, "local ranks to start"),
        ("--steps", at_least(1), 100, "the step to stop at, counting those resumed"),
        ("--batch-size", at_least(1), 8, "paragraphs in a step, over all ranks"),
        ("--accumulation", at_least(1), 1, "micro-batches in a step"),
        ("--context", at_least(2), 128, "tokens in a paragraph"),
        ("--lr", float, 5e-5, "the learning rate after warm-up"),
        ("--evaluate-every", at_least(0), 50, "steps between evaluations, or 0 for none"),
        ("--seed", at_least(0), 0, "of the order and of dropout"),
    ]:
        parser.add_argument(flag, type=kind, default=default, help=f"{about} (default: {default})")
    parser.add_argument("--dropout", type=float, help="a rate in place of all the model's own")
    parser.add_argument("--ema", type=float, metavar="DECAY", help="evaluate averaged weights")
    parser.add_argument("--bf16", action="store_true", help="use mixed precision")
    parser.add_argument(
        "--save", metavar="FOLDER", help="save after each evaluation, and at the end"
    )
    parser.add_argument("--resume", metavar="FOLDER", help="continue from a checkpoint")
    return parser


def main():
    parser = make_parser()
    args = parser.parse_args()
    if args.batch_size % (args.ranks * args.accumulation):
        parser.error("--batch-size must be a multiple of --ranks times --accumulation")
    if not 0 <= (args.dropout or 0) < 1:
        parser.error("--dropout must be at least 0, and less than 1")
    try:
        ss.launch(finetune, args.backend, args.ranks, args=(*read_paragraphs(args), args))
    except (OSError, ValueError, ss.SetupError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
