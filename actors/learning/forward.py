"""The forward pass: each prompt once where that is exact, and the output head on completion tokens only."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from actors.types import Sample

# In these, tokens meet only through attention that follows a 4D mask and `position_ids`. The tests try each.
SHAREABLE = ("gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")

Row = list[Sample]  # samples laid end to end after one copy of their prompt


@dataclass(frozen=True)
class Scores:
    logprobs: torch.Tensor  # (samples, longest completion), 0 on padding
    entropy: torch.Tensor | None  # the same shape
    aux_loss: torch.Tensor | None


class Forward:
    def __init__(self, config: Any) -> None:
        text = config.get_text_config()
        self._shares = config.model_type in SHAREABLE and text._attn_implementation in ("sdpa", "eager")
        self._window = getattr(text, "sliding_window", None) or float("inf")
        self._hidden_size = text.hidden_size

    def footprint(self, samples: Sequence[Sample]) -> int:
        """The positions that the model would compute, padding included."""
        rows = self.rows(samples)
        return len(rows) * _width(rows)

    def rows(self, samples: Sequence[Sample]) -> list[Row]:
        """A row for each prompt where that is exact and cheaper, else a row for each sample."""
        padded = [[sample] for sample in samples]
        if not self._shares or _width(padded) > self._window:  # a 4D mask would bypass the sliding window
            return padded
        shared = [list(row) for _, row in groupby(samples, key=lambda sample: sample.prompt_ids)]
        return min(padded, shared, key=self._cost)

    def __call__(self, model: Any, backbone: Any, samples: Sequence[Sample], with_aux_loss: bool = False) -> Scores:
        """`model` has TRL's fused head and may be wrapped by peft and DDP; `backbone` is the part before the head."""
        device = next(backbone.parameters()).device
        inputs, predictors = _lay_out(self.rows(samples), backbone.dtype, device)
        targets = torch.tensor([token for sample in samples for token in sample.completion.ids], device=device)
        if with_aux_loss:
            inputs["output_router_logits"] = True

        def keep_predictors(module: Any, args: Any, output: Any) -> Any:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[predictors][None]  # (1, targets, hidden)
            return output

        with backbone.register_forward_hook(keep_predictors):
            output = model(**inputs, shift_labels=targets[None], fused_lm_head=True)

        def by_sample(flat: torch.Tensor) -> torch.Tensor:
            return pad_sequence(list(flat[0].split([len(s.completion.ids) for s in samples])), batch_first=True)

        entropy = None if output.entropy is None else by_sample(output.entropy)
        return Scores(by_sample(output.log_probs), entropy, output.aux_loss)

    def _cost(self, rows: list[Row]) -> float:
        # A token's attention over n others costs about n / (6 x hidden size) of its linear layers.
        width = _width(rows)
        return len(rows) * width * (1 + width / (6 * self._hidden_size))


def _width(rows: list[Row]) -> int:
    return max(len(row[0].prompt_ids) + sum(len(sample.completion.ids) for sample in row) for row in rows)


def _lay_out(rows: list[Row], dtype: torch.dtype, device: torch.device) -> tuple[dict[str, Any], torch.Tensor]:
    """The model's right-padded inputs, and for each completion token the flat position that predicts it."""
    width = _width(rows)
    ids, positions = torch.zeros((2, len(rows), width), dtype=torch.long)
    branch = torch.full((len(rows), width), -1)  # 0 on the prompt, n on the nth completion, -1 on padding
    predictors = []
    for index, row in enumerate(rows):
        prompt, start, offset = len(row[0].prompt_ids), 0, index * width
        for number, tokens in enumerate([row[0].prompt_ids, *(sample.completion.ids for sample in row)]):
            end = start + len(tokens)
            ids[index, start:end] = torch.tensor(tokens)
            positions[index, start:end] = torch.arange(len(tokens)) + (prompt if number else 0)
            branch[index, start:end] = number
            if number:
                predictors += [offset + prompt - 1, *range(offset + start, offset + end - 1)]
            start = end

    branch = branch.to(device)
    inputs = {"input_ids": ids.to(device), "attention_mask": (branch >= 0).long()}
    if any(len(row) > 1 for row in rows):
        query, key = branch[:, :, None], branch[:, None, :]
        visible = ((key == 0) | (key == query)).tril()  # (rows, width, width)
        mask = torch.zeros(visible.shape, dtype=dtype, device=device).masked_fill(~visible, torch.finfo(dtype).min)
        inputs |= {"attention_mask": mask[:, None], "position_ids": positions.to(device)}
    return inputs, torch.tensor(predictors, device=device)
