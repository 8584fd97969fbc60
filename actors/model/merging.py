"""Merging an adapter into its base model."""

from typing import Any

import torch

from actors.errors import RunError

_MERGE_TOLERANCE = 1e-2  # as a share of the logits' spread; float32 rounding stays far below it


@torch.no_grad()
def merged(adapted: Any) -> Any:
    """Merge the adapter into the base model, and check on a probe that the logits have not changed."""
    embeddings = adapted.get_input_embeddings().weight
    probe = torch.linspace(0, len(embeddings) - 1, 16, device=embeddings.device).long()[None]
    expected = adapted(input_ids=probe).logits

    # An adapter on only one of the embeddings and the output head must not change the other through their tie.
    seen = set()
    for module in adapted.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.data_ptr() in seen:
                setattr(module, name, torch.nn.Parameter(parameter.clone()))
            seen.add(parameter.data_ptr())
    was_tied = getattr(adapted.config, "tie_word_embeddings", False)
    adapted.config.tie_word_embeddings = False  # or peft would warn of it
    try:
        model = adapted.merge_and_unload(safe_merge=True)
    except (ValueError, NotImplementedError) as error:
        raise RunError(f"the adapter cannot be merged: {error}. Load it with peft instead.") from None
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    if was_tied:
        is_tied = torch.equal(first.weight, last.weight)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
        if is_tied:
            last.weight = first.weight

    if not (model(input_ids=probe).logits - expected).abs().max() <= _MERGE_TOLERANCE * expected.std():
        raise RunError("merging this adapter would change its answers. Load it with peft instead.")
    return model
