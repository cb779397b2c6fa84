"""Families from transformers. Their batches are padded, with labels of -100 there."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.families.family import CLASSES, PIXELS, ROWS, Batch, Family, WithLoss

WORDS, LENGTH = 32, 6
CAUSAL, MASKED, SEQ2SEQ = "CausalLM", "MaskedLM", "Seq2SeqLM"
IMAGE, AUDIO, SPEECH = "ImageClassification", "AudioClassification", "SpeechSeq2Seq"

#: Whichever of these a configuration has.
TINY = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size"], 16),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim"], 16),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "classifier_proj_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers"], 1),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_key_value_heads"], 1),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["head_dim", "d_kv"], 8),
    "vocab_size": WORDS,
    "image_size": PIXELS,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
WAVEFORM = {"conv_dim": (8,) * 7, "mask_time_prob": 0.0}  # the mask is random, as dropout is
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}


def model(model_type: str, task: str, checkpointed: bool = False, **options: Any) -> nn.Module:
    import transformers

    kind = transformers.CONFIG_MAPPING[model_type]
    defaults = kind().to_dict()
    tiny = {key: value for key, value in TINY.items() if key in defaults}
    tiny |= {key: 0.0 for key, value in defaults.items() if "drop" in key and type(value) is float}
    config = kind(**tiny | TOKENS | {"num_labels": CLASSES} | options)
    built = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    if checkpointed:
        built.gradient_checkpointing_enable()
    return built


def own_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss


def batch(task: str) -> Batch:
    def mask(length: int) -> Tensor:
        return (torch.arange(length) < torch.tensor([[6], [4], [3]]) * length // 6).long()

    tokens = torch.randint(3, WORDS, (ROWS, LENGTH)) * mask(LENGTH)
    labels, classes = tokens.masked_fill(tokens == 0, -100), torch.randint(CLASSES, (ROWS,))
    if task == IMAGE:
        return {"pixel_values": torch.randn(ROWS, 3, PIXELS, PIXELS), "labels": classes}
    if task == AUDIO:
        sound = torch.randn(ROWS, 2000)
        return {"input_values": sound, "attention_mask": mask(2000), "labels": classes}
    if task == SPEECH:
        return {"input_features": torch.randn(ROWS, 80, 8), "labels": labels}
    return {"input_ids": tokens, "attention_mask": mask(LENGTH), "labels": labels}


def _family(name: str, kind: str, task: str, options: dict[str, Any] | None = None) -> Family:
    def build() -> nn.Module:
        return WithLoss(model(name.partition(":")[0], task, **options or {}), own_loss)

    return Family("transformers", kind, build, partial(batch, task))


_TABLE: dict[str, tuple[Any, ...]] = {
    "gpt2": ("decoder", CAUSAL),
    "llama": ("decoder", CAUSAL),
    "llama:eager": ("decoder", CAUSAL, {"attn_implementation": "eager"}),
    "llama:checkpointed": ("decoder", CAUSAL, {"checkpointed": True}),
    "mistral": ("decoder", CAUSAL),
    "mistral:past-its-window": ("decoder", CAUSAL, {"sliding_window": 3}),
    "qwen2": ("decoder", CAUSAL),
    "gemma2": ("decoder", CAUSAL, {"num_hidden_layers": 2}),  # one of each kind
    "gpt_neox": ("decoder", CAUSAL),
    "opt": ("decoder", CAUSAL, {"word_embed_proj_dim": 16}),
    "bloom": ("decoder", CAUSAL),
    "falcon": ("decoder", CAUSAL),
    "gptj": ("decoder", CAUSAL, {"rotary_dim": 4}),
    "phi3": ("decoder", CAUSAL),
    "mixtral": ("experts", CAUSAL),
    "mixtral:balanced": ("experts", CAUSAL, {"output_router_logits": True}),
    "mixtral:checkpointed": ("experts", CAUSAL, {"checkpointed": True}),
    "qwen2_moe": ("experts", CAUSAL, {"num_experts": 8}),
    "olmoe": ("experts", CAUSAL, {"num_experts": 12}),
    "gpt_oss": ("experts", CAUSAL, {"num_local_experts": 8, "num_hidden_layers": 2}),
    "t5": ("encoder-decoder", SEQ2SEQ, {"num_decoder_layers": 1}),
    "bart": ("encoder-decoder", SEQ2SEQ),
    "pegasus": ("encoder-decoder", SEQ2SEQ),
    "bert": ("encoder", MASKED),
    "roberta": ("encoder", MASKED),
    "distilbert": ("encoder", MASKED),
    "albert": ("encoder", MASKED),
    "deberta-v2": (
        "encoder",
        MASKED,
        {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]},
    ),
    "vit": ("encoder", IMAGE),
    "resnet": ("convolutional", IMAGE, STAGES),
    "regnet": ("convolutional", IMAGE, STAGES | {"groups_width": 4}),
    "convnext": ("convolutional", IMAGE, STAGES | {"num_stages": 2}),
    "poolformer": ("convolutional", IMAGE, STAGES | {"num_encoder_blocks": 2}),
    "swin": ("windowed", IMAGE, {"embed_dim": 8, "depths": [2], "num_heads": [2]}),
    "modernbert": ("windowed", MASKED, {"num_hidden_layers": 2}),
    "mamba": ("recurrent", CAUSAL),
    "rwkv": ("recurrent", CAUSAL, {"num_hidden_layers": 2, "attention_hidden_size": 16}),
    "recurrent_gemma": ("recurrent", CAUSAL, {"num_hidden_layers": 3, "lru_width": 16}),
    "wav2vec2": ("audio", AUDIO, WAVEFORM),
    "wavlm": ("audio", AUDIO, WAVEFORM),
    "whisper": ("audio", SPEECH, {"max_source_positions": 4}),
    "cohere": ("decoder", CAUSAL),
    "gpt_neo": (
        "decoder",
        CAUSAL,
        {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    ),
    "qwen3_moe": ("experts", CAUSAL, {"num_experts": 12}),
    "jamba": (
        "experts",
        CAUSAL,
        {
            "num_hidden_layers": 2,
            "num_experts": 4,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "use_mamba_kernels": False,
        },
    ),
    "marian": ("encoder-decoder", SEQ2SEQ, {"decoder_vocab_size": WORDS}),
    "electra": ("encoder", MASKED),
    "segformer": (
        "encoder",
        IMAGE,
        STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2]},
    ),
    "data2vec-audio": ("audio", AUDIO, WAVEFORM),
    # Held out.
    "starcoder2": ("decoder", CAUSAL),
    "xglm": ("decoder", CAUSAL, {"attention_heads": 2}),
    "granitemoe": ("experts", CAUSAL),
    "mt5": ("encoder-decoder", SEQ2SEQ, {"num_decoder_layers": 1}),
    "mpnet": ("encoder", MASKED),
    "dinov2": ("encoder", IMAGE),
    "hubert": ("audio", AUDIO, WAVEFORM),
}
FAMILIES = {name: _family(name, *row) for name, row in _TABLE.items()}
