"""examples/finetune.py on a tiny Llama, and the plain loop that it must follow."""

import copy
import itertools

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from examples import finetune
from tests.tiny_gpt2 import CONTEXT, VOCABULARY, save_tokenizer

LR, DECAY = 0.01, 0.5


def tiny_llama():
    """Like SmolLM2, it has grouped queries and a tied head."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        max_position_embeddings=CONTEXT,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    return LlamaForCausalLM(config)


def write_job(folder):
    """Write a model and a text of five batches, and return the arguments that name them."""
    tiny_llama().save_pretrained(folder / "model")
    save_tokenizer(folder / "model")
    (folder / "text").write_text("\n\n".join(f"{n} is {'I' * (n % 13)}" for n in range(24)))
    sizes = ["--context", CONTEXT, "--batch-size", 4]
    return [folder / "text", "--model", folder / "model", *sizes, "--lr", LR, "--ema", DECAY]


def parse(*arguments):
    """What `finetune` takes after its backend."""
    args = finetune.make_parser().parse_args(map(str, arguments))
    return *finetune.read_paragraphs(args), args


def plain_losses(job, steps):
    """The same batches through torch alone, in float64, and the held-out loss at the end."""
    examples, held_out, args = parse(*job)
    model = tiny_llama().double()
    average = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, (t + 1) / 10))

    def loss_of(model, rows):
        """Each paragraph alone, and without its padding."""
        texts = [row[row != -100] for row in rows]
        chances = (model(text[None, :-1]).logits[0].log_softmax(-1) for text in texts)
        picked = [
            rows.gather(-1, text[1:, None]) for rows, text in zip(chances, texts, strict=True)
        ]
        return -torch.cat(picked).mean()

    losses, passes = [], itertools.repeat(finetune.make_loader(examples, args))
    for batch in itertools.islice(itertools.chain.from_iterable(passes), steps):
        optimizer.zero_grad()
        (loss := loss_of(model, batch["labels"])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = DECAY * mean.data + (1 - DECAY) * weight.data
        losses.append(loss.item())
    return losses, [loss_of(average, [example["labels"] for example in held_out]).item()]
