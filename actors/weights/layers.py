"""A learner's whole model as generators take it: a layer at a time, in their precision, under a checkpoint's names.

transformers and vLLM give some weights different names in memory, and agree only on those in a checkpoint.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from actors.model.saving import check_shapes, saved_layers
from actors.model.weight_files import MODEL_FILES, Shapes
from actors.weights.channel import Tensors

_FILE_BYTES = 256 * 10**6  # layers share a file up to this size
_CHECKED: WeakSet[Any] = WeakSet()  # the models whose layers have been seen to make a model that loads


class Layers:
    """Under FSDP, reading a layer is a collective, so every rank has to read every layer, in order."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype
        self._kept_exact = model._get_dtype_plan(dtype)
        self._shapes: Shapes = {}  # of what has been read
        self._layers = saved_layers(model)

    def __len__(self) -> int:
        return len(self._layers)

    def size(self, index: int) -> int:
        """In bytes."""
        return sum(each.numel() * self._dtype_of(name, each).itemsize for name, each in self._layers[index].items())

    @torch.no_grad()
    def read(self, index: int) -> Tensors:
        """On the learner's device. A tensor may be the weight itself, so it is valid only until the next step."""
        tensors = {name: self._gathered(name, weight) for name, weight in self._layers[index].items()}
        tensors = revert_weight_conversion(self._model, tensors)
        if self._model not in _CHECKED:
            self._shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}
            if index == len(self) - 1:
                check_shapes(self._model, self._shapes)
                _CHECKED.add(self._model)
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    def _gathered(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        tensor = weight.detach().to(self._dtype_of(name, weight))  # first, so that the ranks exchange fewer bytes
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _dtype_of(self, name: str, weight: torch.Tensor) -> torch.dtype:
        """A generator would drop a matrix's extra bits anyway. Some architectures keep other weights in float32."""
        is_matrix = weight.ndim > 1 and weight.is_floating_point()
        return self._dtype if is_matrix and not any(re.search(p, name) for p in self._kept_exact) else weight.dtype


def write_layers(layers: Layers, folder: Path | None) -> Iterator[Path]:
    """Write safetensors files, and yield each when it is complete. A rank with no folder only helps to gather."""
    files = _files(layers)
    file_of: dict[str, str] = {}
    for name, indices in files.items():
        tensors: Tensors = {}
        for index in indices:
            tensors |= layers.read(index)
        if folder:
            # A layer's experts are views of one tensor, which safetensors would refuse.
            save_file({k: v.to("cpu", copy=v._is_view()) for k, v in tensors.items()}, folder / name, {"format": "pt"})
            file_of |= dict.fromkeys(tensors, name)
            tensors.clear()
            yield folder / name
    if folder and len(files) > 1:
        (folder / MODEL_FILES[1]).write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
        yield folder / MODEL_FILES[1]


def _files(layers: Layers) -> dict[str, list[int]]:
    """The layers that go into each file, by its name."""
    parts: list[list[int]] = []
    for index in range(len(layers)):
        if not parts or sum(map(layers.size, [*parts[-1], index])) > _FILE_BYTES:
            parts.append([])
        parts[-1].append(index)
    if len(parts) == 1:
        return {MODEL_FILES[0]: parts[0]}
    return {f"model-{number:05}-of-{len(parts):05}.safetensors": part for number, part in enumerate(parts, 1)}
