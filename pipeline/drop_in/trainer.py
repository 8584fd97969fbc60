"""`GRPOTrainer`, the class that a TRL script calls."""

import copy
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate import Accelerator
from transformers import TrainerControl, TrainerState, set_seed, trainer_pt_utils
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput, speed_metrics

from actors.errors import InputError
from actors.scoring.calls import RewardRequest
from pipeline.config.ray_job import located
from pipeline.config.tools import environment_rewards
from pipeline.driver.evaluate import evaluate
from pipeline.drop_in import hub, training
from pipeline.drop_in.arguments import GRPOConfig
from pipeline.drop_in.callbacks import Logs, default_callbacks, evaluation_logs, is_user_callback
from pipeline.drop_in.datasets import for_callbacks, read_whole
from pipeline.drop_in.local_copies import STARTING_MODELS, local_folder, to_upload
from pipeline.drop_in.model_io import tokenizer_for
from pipeline.drop_in.output_dir import save_metrics, save_state
from pipeline.drop_in.to_config import ScriptInputs, as_list, resolve_weights, reward_entries, with_fitting_prompts
from pipeline.drop_in.user_model import UserModel
from pipeline.inputs.schedule import TrainingPosition
from pipeline.monitor.notices import each_notice_once, notices

log = logging.getLogger("grpo")

_UNSUPPORTED = {
    "optimizers": "the learners build their own. Choose one with optim and lr_scheduler_type",
    "rollout_func": "the pipeline's generators do the sampling. Remove it, or use TRL's own trainer",
}
# TRL's trainer copies these options from its arguments, and scripts read and set them there.
_SETTINGS = (
    *("beta", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "loss_type", "scale_rewards"),
    *("num_generations", "num_iterations", "max_completion_length", "epsilon_high", "importance_sampling_level"),
)


class GRPOTrainer:
    """Takes the arguments of `trl.GRPOTrainer`, and trains on Ray. Bad input raises ValueError."""

    log_metrics = trainer_pt_utils.log_metrics

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        *,
        reward_weights: Sequence[float] | None = None,
        tokenizer: Any = None,
    ) -> None:
        _validate_overrides(type(self))
        _validate_arguments(optimizers=optimizers, rollout_func=rollout_func)
        self.tools, self.environment_factory = as_list(tools), environment_factory
        self.environments: list[Any] | None = None  # those that the script's rewards were last given
        self.args = args or GRPOConfig(f"{Path(getattr(model, 'name_or_path', str(model))).name}-GRPO")
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.reward_funcs, self.reward_processing_classes = as_list(reward_funcs), as_list(reward_processing_classes)
        self.state, self.control = TrainerState(), TrainerControl()
        self.hub_model_id: str | None = None
        self._shown_notices: set[str] = set()
        self._is_busy = self.is_in_train = False
        self._bridge: training.CallbackBridge | None = None  # during `train`
        set_seed(self.args.seed)
        with self._busy():
            self._user_model = UserModel(model, self.args, peft_config, quantization_config)
            given = tokenizer if processing_class is None else processing_class
            self.processing_class = tokenizer_for(self._user_model.name, given, self._user_model.hub_options)
            self._environment_rewards = environment_rewards(environment_factory, [], [])
            self._given_weights, self._first_weights = reward_weights, None
            has_prompts = train_dataset is not None or environment_factory is not None
            script = self._script(train_dataset if has_prompts else [None], None)
            self._first_weights = torch.tensor([reward["weight"] for reward in script.rewards], dtype=torch.float64)
            self.reward_weights = self._first_weights.clone()
            self.reward_func_names = [reward.name for reward in script.config(self._user_model.sections()).rewards]
            if self.args.push_to_hub:
                self.init_hf_repo()
            every = [*default_callbacks(self.args), *(callbacks or ())]
            self.callback_handler = CallbackHandler(every, self._user_model.loaded, self.processing_class, None, None)
        self.control = self.callback_handler.on_init_end(self.args, self.state, self.control)

    def __getattr__(self, name: str) -> Any:
        if name not in _SETTINGS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.args, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and "args" in vars(self):
            setattr(self.args, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def model(self) -> Any:
        """The model in this process. After `train` it has the trained weights, as does a model that was passed in."""
        return self._user_model.get()

    @model.setter
    def model(self, model: Any) -> None:
        self._user_model = UserModel(model, self.args, None, None)

    @property
    def tokenizer(self) -> Any:
        return self.processing_class

    @property
    def accelerator(self) -> Any:
        """An accelerator for the script's single process."""
        return Accelerator(cpu=self.args.use_cpu)

    def train(self, resume_from_checkpoint: bool | str | os.PathLike[str] | None = None) -> TrainOutput:
        """Starts afresh from `self.model` unless told to resume, here or in the config. An earlier run is kept."""
        args = self.args
        if self.train_dataset is None and self.environment_factory is None:
            raise InputError("there is nothing to train on. Give the trainer a train_dataset.")
        evaluates = args.eval_strategy != "no" or args.eval_on_start
        if evaluates and self.eval_dataset is None:
            raise InputError("evaluation is asked for, with no eval_dataset. Give one, or set eval_strategy='no'.")
        if args.load_best_model_at_end and args.eval_strategy == "no":
            raise InputError("load_best_model_at_end needs evaluations to go by. Set eval_strategy.")
        has_callbacks = any(map(is_user_callback, self.callback_handler.callbacks))
        with self._busy():
            train = for_callbacks(self.train_dataset, args) if has_callbacks else self.train_dataset
            # A script's callback may ask for an evaluation even if the arguments schedule none.
            script = self._script(train, read_whole(self.eval_dataset) if evaluates or has_callbacks else None)
            if args.push_to_hub:  # The script may have set this since, or its token may have expired.
                self.init_hf_repo()
            self.is_in_train, self._started_with = True, self._settings()
            output = training.train(self, script, self._user_model, resume_from_checkpoint)
        if args.push_to_hub:
            self.push_to_hub()
        return output

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Logs:
        """Samples and scores with `self.model` as it is now. There is no `eval_loss`."""
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(rows, str) and isinstance(self.eval_dataset, Mapping):
            rows = self.eval_dataset[rows]
        if rows is None:
            raise InputError("there is nothing to evaluate on. Give evaluate(), or the trainer, an eval_dataset.")
        began = time.time()
        rows = read_whole(rows)
        with self._busy(), tempfile.TemporaryDirectory() as scratch:
            # The training rows only serve to find duplicates among the held-out rows.
            lacks_rows = self.train_dataset is None and self.environment_factory is None
            script = self._script([] if lacks_rows else self.train_dataset, rows)
            model = self._user_model.for_workers(self.processing_class, local_folder(script.output_dir), Path(scratch))
            cursor = TrainingPosition(step=self.state.global_step)
            with self._user_model.offloaded_to_cpu():
                (batch,) = with_fitting_prompts(lambda config: evaluate(config, [None], cursor), script.config(model))
        logs = evaluation_logs(metric_key_prefix, batch.metrics(), list(batch.records()))
        logs |= speed_metrics(metric_key_prefix, began, num_samples=len(batch.groups))
        self.log(logs)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, logs)
        return logs

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Writes the adapter or the whole model, and the tokenizer. The default is `args.output_dir`."""
        if self.is_in_train:
            log.warning("During training, save_model writes the last checkpoint's weights. Set control.should_save.")
        with to_upload(located(output_dir or self.args.output_dir)) as folder:
            self._user_model.save(folder)
            self.processing_class.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def save_metrics(self, split: str, metrics: Logs, combined: bool = True) -> None:
        save_metrics(located(self.args.output_dir), split, metrics, combined)

    def save_state(self) -> None:
        save_state(located(self.args.output_dir), self.state)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None
    ) -> None:
        folder = located(self.args.output_dir)
        hub.write_card(folder, model_name or folder.name, self._user_model.name, dataset_name, as_list(tags))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **card: Any,
    ) -> Any:
        """Uploads the model, tokenizer and card, and nothing else of the run."""
        self.init_hf_repo(token)
        readme = located(self.args.output_dir) / "README.md"
        if card or not readme.exists():
            self.create_model_card(**card)
        with tempfile.TemporaryDirectory() as folder:
            self.save_model(folder, _internal_call=True)
            Path(folder, "README.md").write_bytes(readme.read_bytes())
            token, revision = token or self.args.hub_token, revision or self.args.hub_revision
            return hub.push(Path(folder), str(self.hub_model_id), commit_message, token, revision)

    def init_hf_repo(self, token: str | None = None) -> None:
        name = self.args.hub_model_id or located(self.args.output_dir).name
        self.hub_model_id = hub.open_repo(name, token or self.args.hub_token, self.args.hub_private_repo)

    def end(self) -> None:
        """In TRL this closes the trackers and the process group. Here `train` has already done so."""

    def log(self, logs: Logs, start_time: float | None = None) -> None:
        logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.control = self.callback_handler.on_log(self.args, self.state, self.control, logs)

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return True

    is_local_process_zero = is_world_process_zero

    def _script(self, train: Any, held_out: Any) -> ScriptInputs:
        args, folder = self.args, local_folder(located(self.args.output_dir)) / STARTING_MODELS
        entries = reward_entries(self.reward_funcs, self.reward_processing_classes, folder, args.trust_remote_code)
        weights = resolve_weights(args, self._given_weights, len(entries)) + [1.0] * len(self._environment_rewards)
        entries += self._environment_rewards
        if not entries:
            raise InputError(
                "reward_funcs is empty. Give a function, a reward model's name or a list of them, or an "
                "environment_factory whose environment has a method get_reward."
            )
        if self._first_weights is not None and list(self.reward_weights) != list(self._first_weights):
            weights = list(map(float, self.reward_weights))
        rewards = [entry | {"weight": weight} for entry, weight in zip(entries, weights, strict=True)]
        agent = (self.tools, self.environment_factory, self._begin_step)
        return ScriptInputs(args, rewards, train, held_out, self._state_for, *agent)

    def _settings(self) -> dict[str, Any]:
        weights = list(map(float, self.reward_weights))
        return {name: getattr(self.args, name) for name in _SETTINGS} | {"reward_weights": weights}

    def _warn_of_changed_settings(self) -> None:
        now = self._settings()
        for name in [name for name, value in self._started_with.items() if now[name] != value]:
            del self._started_with[name]
            way = "Keep the weight in a reward object." if name == "reward_weights" else "Train in several calls."
            log.warning("trainer.%s was changed, which has no effect until the next call of train. %s", name, way)

    def _begin_step(self) -> None:
        if self._bridge:
            self._bridge.begin_step()

    def _state_for(self, call: RewardRequest) -> TrainerState:
        """Returns the state for a script's reward: the trainer's own as in TRL, or a copy if the batch is ahead."""
        self.environments = [episode.environment() for episode in call.episodes if episode.environment] or None
        if not call.evaluation:
            self._begin_step()
        if (self.state.global_step, self.state.max_steps) == (call.state.global_step, call.state.max_steps):
            return self.state
        ahead = copy.copy(self.state)
        ahead.global_step, ahead.max_steps, ahead.epoch = call.state.global_step, call.state.max_steps, call.state.epoch
        ahead.num_train_epochs = call.state.num_train_epochs
        return ahead

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """Wraps each public call. The arguments are read again every time, but each notice is shown only once."""
        if self._is_busy:
            raise InputError("a callback cannot call train() or evaluate(). Set control.should_evaluate instead.")
        self._is_busy = True
        try:
            with notices(self._shown_notices), each_notice_once():
                yield
        finally:
            self._is_busy = self.is_in_train = False
            self._bridge = None


def _validate_arguments(**given: Any) -> None:
    for name, value in given.items():
        if any(value) if isinstance(value, tuple) else value:
            raise InputError(f"{name} is not supported: {_UNSUPPORTED[name]}.")


def _validate_overrides(subclass: type) -> None:
    """Rejects a subclass that overrides one of TRL's methods which this trainer would never call."""
    for parent in subclass.__mro__[: subclass.__mro__.index(GRPOTrainer)]:
        for name, value in vars(parent).items():
            if callable(value) and hasattr(trl.GRPOTrainer, name) and not hasattr(GRPOTrainer, name):
                raise InputError(
                    f"{parent.__name__}.{name} would never be called: sampling and the loss run in Ray's workers. "
                    "Remove it, or use TRL's own trainer."
                )
