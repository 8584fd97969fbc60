"""Building a model without its weights, and reading them later, when each rank knows which rows it keeps.

transformers can also shard as it reads, but it cuts a stored tensor before it converts it. That gives the wrong rows
for a weight that is joined, split or transposed on loading.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from actors.errors import RunError
from actors.model.loading import (
    ModelSource,
    base_tensors,
    dequantizer_of,
    find_file,
    finish_dequantizing,
    from_pretrained,
    load_config,
    load_embeddings,
)
from actors.model.tensor_files import LazyTensor, Read, local_rows, open_safetensors, run_reads
from actors.model.weight_files import MODEL_FILES, weight_files
from actors.runtime.storage import StoragePath


@dataclass
class _Source:
    """The stored tensors that become one weight. If they are split on loading, they become several."""

    converter: Any = None
    tensors: dict[Any, list[LazyTensor]] = field(default_factory=lambda: defaultdict(list))  # by their pattern

    @property
    def plain(self) -> LazyTensor | None:
        return None if self.converter else self.tensors[None][0]

    @property
    def stacks_experts(self) -> bool:
        """Whether row n of the weight is the nth tensor of each pattern, side by side."""
        match self.converter.operations:
            case [MergeModulelist(dim=0)] | [MergeModulelist(dim=0), Concatenate(dim=1)]:
                return True
        return False

    def expert_reads(self, target: torch.Tensor) -> list[Read]:
        reads = []
        patterns = [pattern for pattern in self.converter.source_patterns if pattern in self.tensors]
        for row, expert in zip(*local_rows(target), strict=True):
            parts = [self.tensors[pattern][expert] for pattern in patterns]
            for part, place in zip(parts, row.split([len(part.like) for part in parts]), strict=True):
                reads += part.reads_into(place)
        return reads

    def convert(self, name: str, model: Any) -> dict[str, torch.Tensor]:
        converter = deepcopy(self.converter)
        for pattern, tensors in self.tensors.items():
            for tensor in tensors:
                converter.add_tensor(name, name, pattern, tensor.read)
        made = converter.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


class DeferredBase:
    """Makes the model that `load_base` would, except that its weights are placeholders, which take no memory.

    They are on the CPU, because on the meta device peft would lose the values of a new adapter. Give them memory with
    `allocate`, shard them, and then call `read`. An adapter may be added in between.

    Models whose base stays frozen may be given the same `shards`. The first to be read fills that, and the others take
    its memory with `take_shards`.
    """

    def __init__(
        self, source: ModelSource, dtype: str, folder: StoragePath, shards: dict[str, torch.Tensor] | None = None
    ) -> None:
        config = load_config(source)
        self.model = model = from_pretrained(source, config, dtype, device_map="meta")
        self._folder, self._shards = folder, shards
        self._sources = _sources(model, folder, model._weight_conversions)
        if dequantizer_of(config):
            finish_dequantizing(model)
        self._tie_equal_weights()
        _initialise_buffers(model)
        for parameter in model.parameters():
            placeholder = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(placeholder, parameter.requires_grad))
        # peft changes the weights' names and FSDP replaces the weights, but both keep the modules.
        self._owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in model.state_dict()}
        if embeddings := base_tensors(source):  # resizing needs the whole of the old ones
            layers = (model.get_input_embeddings(), model.get_output_embeddings())
            for layer in layers:
                allocate(layer, torch.device("cpu"))
            self._read([name for name, owner in self._owners.items() if owner in layers])
            load_embeddings(model, embeddings)

    def read(self) -> None:
        sharded = self._sharded()
        self._read(list(self._owners))
        if self._shards is not None and not self._shards:
            self._shards.update({name: weight._local_tensor.detach() for name, weight in sharded.items()})

    def take_shards(self) -> bool:
        """Point the weights that are sharded by now at the rows that were read before. Returns whether any were."""
        shards, unread = self._shards or {}, len(self._owners)
        for name, weight in self._sharded().items() if shards else ():
            if name in shards and shards[name].dtype == weight.dtype:  # a run may have cast the head
                weight._local_tensor = shards[name].detach()
                del self._owners[name]
        return len(self._owners) < unread

    def _sharded(self) -> dict[str, DTensor]:
        weights = {name: getattr(owner, name.rpartition(".")[2]) for name, owner in self._owners.items()}
        return {name: weight for name, weight in weights.items() if isinstance(weight, DTensor)}

    def _read(self, names: list[str]) -> None:
        targets = {name: getattr(self._owners.pop(name), name.rpartition(".")[2]) for name in names}
        _fill(targets, self._sources, self.model, self._folder)

    def _tie_equal_weights(self) -> None:
        """Some files hold both of two tied weights. transformers ties them if they are equal, but cannot on meta."""
        for target, source in list(self.model.all_tied_weights_keys.items()):
            stored = [self._sources[name].plain for name in (target, source) if name in self._sources]
            if len(stored) == 2 and not _are_equal(*stored):
                del self.model.all_tied_weights_keys[target]
        self.model.tie_weights(recompute_mapping=False)


def safetensors_folder(source: ModelSource) -> StoragePath | None:
    """The base's folder on this node, if its weights are in the format that `DeferredBase` needs."""
    base = replace(source, adapter=None)
    file = find_file(base, MODEL_FILES[0]) or find_file(base, MODEL_FILES[1])
    return file and file.parent


def allocate(module: torch.nn.Module, device: torch.device) -> None:
    """Give the module's placeholders memory, which holds nothing yet."""
    for parameter in module.parameters():
        if 0 in parameter.stride():
            parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)


def read_weights(model: Any, folder: StoragePath) -> None:
    """Replace this rank's part of every weight of the model with what a saved model of the same kind has."""
    sources = _sources(model, folder, get_model_conversion_mapping(model))
    _fill(model.state_dict(keep_vars=True), sources, model, folder)


def _sources(model: Any, folder: Any, conversions: Sequence[Any]) -> dict[str, _Source]:
    """Group a folder's tensors by the name of the weight that they become, as `from_pretrained` does."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state, stored = model.state_dict(), open_safetensors(weight_files(folder))
    sources: dict[str, _Source] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        sources.setdefault(name, _Source(by_pattern.get(pattern))).tensors[pattern].append(stored[key])
    return sources


def _fill(targets: Mapping[str, Any], sources: Mapping[str, _Source], model: Any, folder: StoragePath) -> None:
    reads: list[Read] = []
    filled = [name for name in targets if name in sources]
    for name in list(filled):
        source = sources[name]
        if source.plain:
            reads += source.plain.reads_into(targets[name])
        elif source.stacks_experts:
            reads += source.expert_reads(targets[name])
        else:  # any other conversion needs its tensors whole, so only one is made at a time
            for key, whole in source.convert(name, model).items():
                local, rows = local_rows(targets[key])
                local.copy_(whole.detach()[rows.start : rows.stop])
                filled.append(key)
    done = {id(targets[name]) for name in filled}  # of tied weights, one is stored
    for name, target in targets.items():
        if isinstance(target, torch.nn.Parameter) and id(target) not in done:
            raise RunError(f"{folder} does not fit a {type(model).__name__}: nothing is stored for {name}.")
    run_reads(reads)


def _are_equal(one: LazyTensor | None, other: LazyTensor | None) -> bool:
    if not one or not other:
        return False
    for rows, piece in one.pieces():
        if not torch.equal(piece.read().float(), torch.cat([each.read() for _, each in other.pieces(rows)]).float()):
            return False
    return True


def _initialise_buffers(model: Any) -> None:
    """Compute what no file holds, such as the rotary frequencies. The weights are still on meta, and cost nothing."""
    for module in model.modules():
        module._is_hf_initialized = False  # also without buffers, because a module may fill those of its children
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
