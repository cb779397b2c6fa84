"""Families of models from transformers, at tiny sizes, with the batches that users give them."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

WORDS, LENGTH, ROWS, CLASSES, PIXELS = 32, 6, 3, 3, 32
CAUSAL, MASKED, SEQ2SEQ = "CausalLM", "MaskedLM", "Seq2SeqLM"
IMAGE, AUDIO, SPEECH = "ImageClassification", "AudioClassification", "SpeechSeq2Seq"

#: Whichever of these a configuration takes.
TINY = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size"], 16),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim"], 16),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "classifier_proj_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers"], 1),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_key_value_heads"], 1),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "patch_size"], 16),
    **dict.fromkeys(["head_dim", "d_kv"], 8),
    "vocab_size": WORDS,
    "image_size": PIXELS,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
WAVEFORM = {
    "conv_dim": (8, 8),
    "conv_kernel": (4, 2),
    "conv_stride": (3, 2),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_prob": 0.0,  # random, as dropout is
}


class Family(NamedTuple):
    kind: str
    task: str
    options: dict[str, Any] = {}  # noqa: RUF012


#: The mends were written with these at hand.
STUDIED = {
    "gpt2": Family("decoder", CAUSAL),
    "llama": Family("decoder", CAUSAL),
    "mistral": Family("decoder", CAUSAL, {"sliding_window": 3}),
    "qwen2": Family("decoder", CAUSAL),
    "gemma2": Family("decoder", CAUSAL, {"sliding_window": 3}),
    "gpt_neox": Family("decoder", CAUSAL),
    "opt": Family("decoder", CAUSAL),
    "bloom": Family("decoder", CAUSAL),
    "mixtral": Family("experts", CAUSAL, {"num_local_experts": 3}),
    "t5": Family("encoder-decoder", SEQ2SEQ),
    "bart": Family("encoder-decoder", SEQ2SEQ),
    "bert": Family("encoder", MASKED),
    "roberta": Family("encoder", MASKED),
    "distilbert": Family("encoder", MASKED),
    "vit": Family("encoder", IMAGE),
    "resnet": Family("convolutional", IMAGE, {"hidden_sizes": [8, 16], "depths": [1, 1]}),
    "convnext": Family(
        "convolutional",
        IMAGE,
        {"num_stages": 1, "hidden_sizes": [8], "depths": [1], "patch_size": 4},
    ),
    "swin": Family(
        "windowed",
        IMAGE,
        {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2, "patch_size": 8},
    ),
    "mamba": Family("recurrent", CAUSAL, {"state_size": 2}),
    "rwkv": Family("recurrent", CAUSAL, {"num_hidden_layers": 2}),  # its fewest
    "wav2vec2": Family("audio", AUDIO, WAVEFORM),
    "whisper": Family("audio", SPEECH, {"num_mel_bins": 4, "max_source_positions": 4}),
}
#: Chosen afterwards. docs/evidence.md has their first pass rate, which led to further mends.
HELD_OUT = {
    "falcon": Family("decoder", CAUSAL),
    "gptj": Family("decoder", CAUSAL, {"rotary_dim": 4}),
    "phi3": Family("decoder", CAUSAL),
    "pegasus": Family("encoder-decoder", SEQ2SEQ),
    "albert": Family("encoder", MASKED),
    "deberta-v2": Family("encoder", MASKED, {"relative_attention": True, "pos_att_type": ["c2p"]}),
    "regnet": Family(
        "convolutional", IMAGE, {"hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 4}
    ),
    "poolformer": Family(
        "convolutional",
        IMAGE,
        {"num_encoder_blocks": 1, "hidden_sizes": [8], "depths": [1], "patch_size": 16},
    ),
    "modernbert": Family("windowed", MASKED, {"num_hidden_layers": 2, "local_attention": 4}),
    "recurrent_gemma": Family("recurrent", CAUSAL, {"num_hidden_layers": 3, "lru_width": 16}),
    "wavlm": Family("audio", AUDIO, WAVEFORM),
}
#: Other ways to run a family, which do not count as families.
VARIANTS = {
    "llama:eager": Family("decoder", CAUSAL, {"attn_implementation": "eager"}),
    "llama:checkpointed": Family("decoder", CAUSAL),
}
FAMILIES = STUDIED | HELD_OUT | VARIANTS


class OwnLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss


def build(name: str) -> nn.Module:
    """The model with random weights and no dropout, as a function from a batch to its loss."""
    family, (model_type, _, variant) = FAMILIES[name], name.partition(":")
    kind = transformers.CONFIG_MAPPING[model_type]
    arguments = inspect.signature(kind.__init__).parameters
    options = {key: value for key, value in TINY.items() if key in arguments}
    options |= {k: 0.0 for k, v in arguments.items() if "drop" in k and type(v.default) is float}
    config = kind(**options | TOKENS | {"num_labels": CLASSES} | family.options)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{family.task}").from_config(config)
    if variant == "checkpointed":
        model.gradient_checkpointing_enable()
    return OwnLoss(model).train()


def batches(name: str, steps: int = 2) -> list[dict[str, Tensor]]:
    """Padded wherever the task has padding, with labels of -100 there."""
    random, task = torch.Generator().manual_seed(0), FAMILIES[name].task

    def mask(length: int) -> Tensor:
        return (torch.arange(length) < torch.tensor([[6], [4], [3]]) * length // 6).long()

    def batch() -> dict[str, Tensor]:
        tokens = torch.randint(3, WORDS, (ROWS, LENGTH), generator=random) * mask(LENGTH)
        labels = tokens.masked_fill(tokens == 0, -100)
        classes = torch.randint(CLASSES, (ROWS,), generator=random)
        if task == IMAGE:
            pixels = torch.randn(ROWS, 3, PIXELS, PIXELS, generator=random)
            return {"pixel_values": pixels, "labels": classes}
        if task == AUDIO:
            sound = torch.randn(ROWS, 48, generator=random)
            return {"input_values": sound, "attention_mask": mask(48), "labels": classes}
        if task == SPEECH:
            return {"input_features": torch.randn(ROWS, 4, 8, generator=random), "labels": labels}
        return {"input_ids": tokens, "attention_mask": mask(LENGTH), "labels": labels}

    return [batch() for _ in range(steps)]
