"""peft's methods, each on a frozen Llama."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from benchmarks.families import of_transformers
from benchmarks.families.family import Family, WithLoss
from benchmarks.families.of_transformers import CAUSAL, own_loss


def _model(method: str, options: dict[str, Any]) -> nn.Module:
    import peft

    config = getattr(peft, f"{method}Config")(task_type="CAUSAL_LM", **options)
    return WithLoss(peft.get_peft_model(of_transformers.model("llama", CAUSAL), config), own_loss)


def _family(kind: str, method: str, **options: Any) -> Family:
    batch = partial(of_transformers.batch, CAUSAL)
    return Family("peft", kind, partial(_model, method, options), batch)


FAMILIES = {
    "lora": _family("adapter", "Lora"),
    "dora": _family("adapter", "Lora", use_dora=True),
    "ia3": _family("adapter", "IA3"),
    "loha": _family("adapter", "LoHa", target_modules=["q_proj", "v_proj"]),
    "vera": _family("adapter", "Vera"),
    "prefix-tuning": _family("prompt", "PrefixTuning", num_virtual_tokens=4),
    "prompt-tuning": _family("prompt", "PromptTuning", num_virtual_tokens=4),
    "hra": _family("adapter", "HRA", target_modules=["q_proj", "v_proj"]),
    "vblora": _family("adapter", "VBLoRA", vector_length=8),
    # Held out.
    "lokr": _family("adapter", "LoKr", target_modules=["q_proj", "v_proj"]),
    "oft": _family("adapter", "OFT", oft_block_size=4, target_modules=["q_proj", "v_proj"]),
    "p-tuning": _family("prompt", "PromptEncoder", num_virtual_tokens=4, encoder_hidden_size=8),
}
