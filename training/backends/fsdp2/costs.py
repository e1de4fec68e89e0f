"""What training a model of transformers costs, from the shapes of its weights."""

from typing import Any

from torch import nn

from ....profiles.training import Train
from ...planning.costs import Costs, training_costs
from ..adapters import ROWS
from .causal import vision_of


def model_costs(model: Any, train: Train) -> Costs:
    """Count the operations of training it."""
    # Not its `weight`, which peft computes if it trains some rows.
    config, head = model.config.get_text_config(), [*model.get_output_embeddings().parameters()]
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding))
    tables = {id(weight) for weight in (*head, *(m.weight for m in embeddings))}
    weights = 0.0
    text = {id(weight) for weight in model.get_decoder().parameters()} if vision_of(model) else None
    for name, weight in model.named_parameters():
        is_text = text is None or id(weight) in text
        is_adapter = ".lora_" in name or ROWS in name
        if is_text and id(weight) not in tables and not is_adapter and "lm_head" not in name:
            # Each routed expert has one entry of the first axis, and a token passes a few.
            chosen = getattr(config, "num_experts_per_tok", 0) if ".experts." in name else 0
            weights += weight.numel() * (chosen / len(weight) if chosen else 1)
    return training_costs(weights, max(w.numel() for w in head), _attention_width(config), train)


def _attention_width(config: Any) -> float:
    """Count as `Kind.attention_width` does, over all layers. Unusual attention is left out."""
    try:
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size / heads
        width = getattr(config, "qk_head_dim", size) + getattr(config, "v_head_dim", size)
        return config.num_hidden_layers * heads * width
    except (AttributeError, RuntimeError, TypeError):  # It has none, or its layers differ.
        return 0
