"""What is done once to a model that will only generate."""

import copy
from typing import Any

from calm_jax.heads import DiffusionHead, FlowHead
from calm_jax.layers.linear import laid_out_for_decoding


def ready_for_decoding(model: Any) -> Any:
    """The same model, with its matrices laid out and its head's times embedded."""
    if isinstance(getattr(model, "head", None), FlowHead | DiffusionHead):
        model, head = copy.copy(model), copy.copy(model.head)
        head.net = head.net.with_schedule(head.config.times, model.dtype)
        model.head = head
    return laid_out_for_decoding(model)
