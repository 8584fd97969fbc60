"""What a learner's checkpoint holds, and how a learner resumes from one.

The model is stored as `save_pretrained` would store it. The optimiser's files each hold the `state_dict` of some of the
weights. Both are the same for any strategy, and any number of learners can read them. A reference model that
has moved is stored by its weights' names, and not as safetensors, which vLLM would take for a part of the model.
"""

import json
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from peft import PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from transformers.core_model_loading import revert_weight_conversion
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from actors.learning import entropy
from actors.learning.sharding import gather_adapter
from actors.learning.snapshot import Snapshot, Writer, copy_to_host, deal, file_limit, fits_on_hosts, pack, size_of
from actors.model.deferred import read_weights
from actors.model.loading import ModelSource, base_tensors
from actors.model.saving import copy_side_files, saved_layers, side_files
from actors.model.tensor_files import LazyTensor, Read, open_pickles, open_safetensors, run_reads, write_safetensors
from actors.model.weight_files import ADAPTER_FILES, MODEL_FILES
from actors.runtime.storage import StoragePath, files_in, read_with

_WEIGHTS, _INDEX = MODEL_FILES[:2]
_OPTIMISER_FILE = re.compile(r"optimizer(-\d+-of-\d+)?\.pt")
_REFERENCE = "reference.pt"
_REFERENCE_FILE = re.compile(r"reference(-\d+-of-\d+)?\.pt")


class Checkpoints:
    """Saves and restores the state of `learner`. No step draws a random number, so there is no random state to keep."""

    def __init__(self, learner: Any, source: ModelSource) -> None:
        self._learner = learner
        self._source = source
        self._side_files = side_files(source)
        self._is_adapter = isinstance(learner.model, PeftModel)
        self._has_warned = False

    def snapshot(self) -> Snapshot:
        """A collective. Returns this rank's files, as a copy in host memory if there is room for one."""
        learner, accelerator = self._learner, self._learner.accelerator
        weights = [] if self._is_adapter else saved_layers(learner.model)
        optimiser = learner.optimizer.state_dict()
        states = [{index: state} for index, state in sorted(optimiser["state"].items())]
        has_moved = learner.args.sync_ref_model and learner.state.global_step >= learner.args.ref_model_sync_steps
        reference = [{name: weight} for name, weight in self._reference_weights().items()] if has_moved else []
        limit = file_limit(size_of([weights, states, reference]), accelerator.num_processes)
        packed = (pack(weights, _WEIGHTS, limit) if weights else {}) | pack(states, OPTIMIZER_NAME, limit)
        packed |= pack(reference, _REFERENCE, limit) if reference else {}
        dealt, rank = deal(packed, accelerator.num_processes), accelerator.process_index
        is_copy = learner._is_sharded or fits_on_hosts(dealt)  # shards have to be gathered somewhere
        mine = copy_to_host(dealt, rank) if is_copy else tree_map_only(torch.Tensor, torch.Tensor.detach, dealt[rank])
        if not is_copy and not self._has_warned and accelerator.is_main_process:
            print("warning: a checkpoint does not fit in free host memory, so the learners wait while it is written.")
            self._has_warned = True

        files: dict[str, Writer] = {}
        weight_map: dict[str, str] = {}
        for name, parts in mine.items():
            if _OPTIMISER_FILE.fullmatch(name):
                state = {index: state for part in parts for index, state in part.items()}
                groups = [dict(group) for group in optimiser["param_groups"]]
                files[name] = partial(torch.save, {"state": state, "param_groups": groups})
                continue
            if _REFERENCE_FILE.fullmatch(name):
                files[name] = partial(torch.save, {key: weight for part in parts for key, weight in part.items()})
                continue
            tensors: dict[str, torch.Tensor] = {}
            while parts:  # a conversion may copy, so each part is freed before the next is converted
                tensors |= revert_weight_conversion(learner.model, parts.pop())
            files[name] = partial(write_safetensors, tensors)
            weight_map |= dict.fromkeys(tensors, name)

        small = self._small_files()
        if weights and _WEIGHTS not in packed:
            weight_map = dict(sorted(gather_object(list(weight_map.items()))))
            if accelerator.is_main_process:
                index = {"metadata": {"total_size": size_of(weights)}, "weight_map": weight_map}
                small[_INDEX] = json.dumps(index, indent=2).encode()
        files |= {name: partial(_write_bytes, data) for name, data in small.items()}
        return Snapshot(f"checkpoint-{learner.state.global_step}", files, is_copy)

    def restore_adapter(self, checkpoint: StoragePath) -> None:
        """Call this before the model is sharded. An adapter is small, and peft needs it whole."""
        if self._is_adapter:
            stored = open_safetensors([checkpoint / ADAPTER_FILES[0]])
            tensors = {name: tensor.empty() for name, tensor in stored.items()}
            run_reads(read for name in stored for read in stored[name].reads_into(tensors[name]))
            set_peft_model_state_dict(self._learner.model, tensors)

    def restore(self, checkpoint: StoragePath) -> None:
        """Call this once the optimiser is made. Each rank reads only the rows that it keeps."""
        learner, names = self._learner, files_in(checkpoint)
        if not self._is_adapter:
            read_weights(learner.model, checkpoint)
        _read_optimiser(learner.optimizer, [checkpoint / name for name in names if _OPTIMISER_FILE.fullmatch(name)])
        if learner.args.sync_ref_model:
            self._read_reference([checkpoint / name for name in names if _REFERENCE_FILE.fullmatch(name)])
        if learner.args.use_adaptive_entropy and entropy.STATE_FILE in names:
            learner.entropy_bonus.restore((checkpoint / entropy.STATE_FILE).read_bytes())
        learner.state.global_step = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())["global_step"]
        load = partial(torch.load, weights_only=True)
        if learner.accelerator.scaler and SCALER_NAME in names:
            learner.accelerator.scaler.load_state_dict(read_with(checkpoint / SCALER_NAME, load))
        schedule, rate = learner.lr_scheduler, learner.args.learning_rate
        schedule.load_state_dict(read_with(checkpoint / SCHEDULER_NAME, load))
        # The saved learning rate belongs to the old schedule, and `max_steps` or the rate may have changed.
        schedule.base_lrs = [rate] * len(schedule.base_lrs)
        schedule._last_lr = [rate * factor(schedule.last_epoch) for factor in schedule.lr_lambdas]
        for group, current in zip(learner.optimizer.param_groups, schedule._last_lr, strict=True):
            group["lr"], group["initial_lr"] = current, rate

    def _reference_weights(self) -> dict[str, torch.Tensor]:
        reference = self._learner.ref_model
        return dict((reference.module if self._learner._is_sharded else reference).named_parameters())

    def _read_reference(self, files: list[StoragePath]) -> None:
        stored, weights = (each for part in open_pickles(files) for each in part.items()), self._reference_weights()
        run_reads(read for name, tensor in stored for read in tensor.reads_into(weights[name]))

    def _small_files(self) -> dict[str, bytes]:
        """A collective. Rank 0 gets everything but the optimiser's state and a whole model's weights."""
        learner = self._learner
        adapter = gather_adapter(learner.model) if self._is_adapter else {}
        if not learner.accelerator.is_main_process:
            return {}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            learner._save_pretrained(name, adapter)
            if embeddings := base_tensors(self._source):  # generators have them, so only checkpoints need them
                file = folder / ADAPTER_FILES[0]
                save_file(load_file(file) | {k: v.clone() for k, v in embeddings.items()}, file, {"format": "pt"})
            learner.processing_class.save_pretrained(name)
            copy_side_files(self._side_files, folder)
            learner.state.save_to_json(str(folder / TRAINER_STATE_NAME))
            torch.save(learner.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
            if learner.args.use_adaptive_entropy:
                (folder / entropy.STATE_FILE).write_bytes(learner.entropy_bonus.state())
            if learner.accelerator.scaler:
                torch.save(learner.accelerator.scaler.state_dict(), folder / SCALER_NAME)
            return {file: (folder / file).read_bytes() for file in files_in(folder, recursive=True)}


def _read_optimiser(optimiser: torch.optim.Optimizer, files: list[StoragePath]) -> None:
    reads: list[Read] = []

    def empty(parameter: torch.Tensor, stored: LazyTensor) -> torch.Tensor:
        if not stored.like.ndim:  # a count of steps, which torch moves to where the optimiser wants it
            tensor = stored.empty()
        elif isinstance(parameter, DTensor):
            tensor = torch.empty_like(parameter)
        else:
            tensor = stored.empty(parameter.device)
        reads.extend(stored.reads_into(tensor))
        return tensor

    saved = open_pickles(files)
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    optimiser.state.clear()  # Adagrad has made its own already
    state = {
        index: tree_map_only(LazyTensor, partial(empty, parameters[index]), stored)
        for part in saved
        for index, stored in part["state"].items()
    }
    run_reads(reads)
    optimiser.load_state_dict({"state": state, "param_groups": saved[0]["param_groups"]})


def _write_bytes(data: bytes, stream: Any) -> None:
    stream.write(data)
