"""Deciding where a run starts, and which changes to its config a resume accepts."""

import itertools
import logging
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.masking import could_be, is_masked, masked_values
from actors.runtime.storage import StoragePath
from actors.scoring.built_ins import as_scored, by_name, declared_options
from actors.scoring.config import RewardConfig
from actors.scoring.loading import traits
from actors.scoring.states import States
from actors.types import PolicyVersion
from pipeline.config.ray_job import in_working_copy
from pipeline.config.schema import Config, with_defaults
from pipeline.inputs.model_source import Identity, validate_same_weights
from pipeline.inputs.prepare import PreparedRun
from pipeline.inputs.prompt_sets import DIGEST_VERSION, Prompts
from pipeline.inputs.reward_files import edited_files, recorded_digests, reward_digests
from pipeline.inputs.schedule import TrainingPosition
from pipeline.run_folder.checkpoint_files import FORMAT_VERSION, read_cursor, step_of
from pipeline.run_folder.copies import reward_archive
from pipeline.run_folder.folder import RunFolder

log = logging.getLogger("grpo")

_PACKAGES = ("ray-grpo", "ray", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "vllm")
_CHOICE_OF_MODEL = ("trl.load_best_model_at_end", "trl.metric_for_best_model", "trl.greater_is_better")
_MAY_CHANGE = (
    *_CHOICE_OF_MODEL,
    *("generators", "learners", "reward_pool", "rollout.max_staleness", "data.eval", "data.max_eval_prompts"),
    *("environment_pool", "judge_generators", "max_gpus", "coordinator", "health", "eval_only_rewards"),
    *("trl.max_steps", "trl.num_train_epochs", "trl.beta", "trl.learning_rate", "trl.gradient_checkpointing"),
    *("trl.eval_strategy", "trl.eval_steps", "trl.save_strategy", "trl.save_steps", "trl.save_total_limit"),
    *("trl.logging_steps", "trl.log_completions", "trl.disable_tqdm", "trl.report_to", "trl.run_name", "trl.project"),
    *("trl.num_completions_to_print", "trl.eval_delay", "rollout.resample"),
    *("trl.logging_dir", "trl.trackio_space_id", "trl.trackio_bucket_id"),
)
_NOT_COMPARED = ("run", "tune", "output_dir", "data.train")  # the training data is compared by its hash
# A key that is left to the hardware plan is compared as the value that it has on a CPU.
_ON_A_CPU = {
    **{f"{role}.{key}": 1 for role in ("generators", "judge_generators") for key in ("count", "tensor_parallel")},
    **{"learners.count": 1, "learners.strategy": "ddp", "trl.model_init_kwargs.dtype": "float32"},
}


@dataclass(frozen=True)
class ResumePoint:
    """Where an attempt starts, and what it records about its inputs."""

    cursor: TrainingPosition
    checkpoint: StoragePath | None
    policy: PolicyVersion
    data_hash: str
    evaluate: bool = False  # an evaluation is due at the cursor, and has not been made
    finished: bool = False
    reward_states: States = field(default_factory=dict)
    stage_hashes: dict[str, str] = field(default_factory=dict)  # by the key of the stage's data
    model_identity: Identity = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # the hashes of the rewards' files
    edits: list[dict[str, Any]] = field(default_factory=list)  # the edits to those files, each with its step
    damaged: tuple[StoragePath, ...] = ()  # newer checkpoints, which are to be set aside

    def record(self) -> dict[str, Any]:
        """Return the `run` section of the folder's `config.yaml`."""
        return {
            "format_version": FORMAT_VERSION,
            "id": self.policy.run,
            "attempt": self.policy.attempt,
            "data_hash": self.data_hash,
            "data_hash_version": DIGEST_VERSION,
            "model_identity": dict(self.model_identity),
            "digests": self.digests,
            **({"edits": self.edits} if self.edits else {}),
            **({"stage_hashes": self.stage_hashes} if self.stage_hashes else {}),
            "packages": _package_versions(),
        }


def recorded_identity(folder: RunFolder) -> Identity | None:
    """Return the identity of the model that the folder's run started from, unless that run would start over."""
    saved = folder.saved_config()
    return saved["run"].get("model_identity") if saved and (folder.checkpoints() or folder.model.exists()) else None


def find_start(folder: RunFolder, prepared: PreparedRun, digests: dict[str, str] | None = None) -> ResumePoint:
    """Decide where to start, without writing. Pass the `digests` of the rewards' files if they are known already."""
    saved = folder.saved_config()
    checkpoint, damaged = folder.last_sound_checkpoint()
    folder.metrics.read(0)  # to refuse a damaged file now
    start = ResumePoint(
        TrainingPosition(),
        None,
        PolicyVersion(uuid.uuid4().hex[:12], 1, 0),
        prepared.train.digest(),
        stage_hashes={key: prompts.digest() for key, prompts in _stage_prompts(prepared).items()},
        model_identity=prepared.model.identity,
        digests=reward_digests(prepared.user_code, prepared.config.search_path) if digests is None else digests,
    )
    if saved is None or not (checkpoint or damaged or folder.model.exists()):
        if saved:
            log.warning("The earlier attempt in %s saved no checkpoint, so this one starts over.", folder.path)
        return replace(start, evaluate=_evaluation_due(prepared, TrainingPosition(), []))

    record = saved["run"]
    max_steps = prepared.schedule.max_steps
    changes = _allowed_changes(folder, saved, prepared, step_of(checkpoint.name) if checkpoint else None)
    edited = edited_files(recorded_digests(folder.path, saved), start.digests)
    start = replace(start, policy=PolicyVersion(record["id"], record["attempt"] + 1, 0), edits=record.get("edits", []))
    if not checkpoint:
        _validate_finished(folder, damaged, max_steps, [*changes.values(), *(f"{name} was edited" for name in edited)])
        return replace(start, finished=True)

    cursor, reward_states = read_cursor(checkpoint)
    if cursor.step > max_steps:
        raise InputError(f"the run in {folder.path} is at step {cursor.step}. Raise trl.max_steps from {max_steps}.")
    evaluate = _evaluation_due(prepared, cursor, folder.metrics.read(cursor.step))
    finished = cursor.step == max_steps and not evaluate
    if edited and finished and folder.holds_final_model():
        raise InputError(
            f"the run in {folder.path} finished at step {cursor.step}, before {' and '.join(edited)} changed, so no "
            "step is left for that edit. Raise trl.max_steps to go on with it, or choose another output_dir."
        )
    for newer, damage in damaged.items():
        log.warning("%s is damaged: %s. Training sets it aside, and resumes from %s.", newer, damage, checkpoint.name)
    unapplied = [text for key, text in changes.items() if key not in _CHOICE_OF_MODEL]
    if not finished:
        log.info("Resuming from step %d.%s", cursor.step, "".join(f"\n  changed: {text}" for text in changes.values()))
    elif unapplied or edited:
        log.warning("No step is left to apply this to: %s.", "; ".join([*unapplied, *edited]))
    if edited and not finished:
        message = "The rewards changed after step %d: %s was edited. The files from before are kept in %s."
        log.warning(message, cursor.step, " and ".join(edited), reward_archive(cursor.step))
        start = replace(start, edits=[*start.edits, {"step": cursor.step, "files": edited}])
    start = replace(start, cursor=cursor, checkpoint=checkpoint, reward_states=reward_states, damaged=tuple(damaged))
    return replace(start, evaluate=evaluate, finished=finished)


def _allowed_changes(
    folder: RunFolder, saved: dict[str, Any], prepared: PreparedRun, step: int | None
) -> dict[str, str]:
    """Describe each allowed change to the config, by its key, and refuse any other change."""
    record = saved["run"]
    changes = config_changes(saved, prepared.config)
    if record.get("model_identity") == prepared.model.identity:
        changes.pop("model", None)  # the same weights are in another place
    to_come = () if step is None else _stage_keys_to_come(saved, prepared, step)
    file = folder.path / "config.yaml"
    hash_version = record.get("data_hash_version", 1)
    explanations = []
    written = datetime.fromtimestamp(file.stat().st_mtime) if isinstance(file, Path) else None

    def is_same_data(old: str | None, prompts: Prompts | None) -> bool:
        if old is None or prompts is None:
            return False
        if old == prompts.digest():
            return True
        # A hash may also differ because this release reads the same file differently.
        cause = prompts.explain(old, hash_version, prepared.config, prepared.model.tokenizer, written)
        if cause:
            explanations.append(cause)
        return bool(cause)

    hashes, stages = record.get("stage_hashes", {}), _stage_prompts(prepared)
    for key in hashes | stages:
        if not is_same_data(hashes.get(key), stages.get(key)):
            changes[key] = f"the prompts in {key}"
    refused = [text for key, text in changes.items() if not may_change(key, prepared) and not _within(key, to_come)]
    if not is_same_data(record["data_hash"], prepared.train):
        refused.append("the training prompts or their columns (data.train)")
    if refused:
        raise InputError(
            f"{folder.path} holds a run that differs in: {'; '.join(refused)}. Undo that to resume it, or choose "
            "another output_dir for a new run."
        )
    fix = "Put the original model back to resume the run, or choose another output_dir for a new run."
    validate_same_weights(record.get("model_identity", {}), prepared.model.identity, prepared.model.source, fix)
    for cause in dict.fromkeys(explanations):
        log.warning("%s", cause)
    return changes


def _validate_finished(folder: RunFolder, damaged: dict[StoragePath, str], max_steps: int, changes: list[str]) -> None:
    """Refuse a run without a sound checkpoint, unless it has finished and nothing more is asked of it."""
    if damaged:
        last, damage = next(iter(damaged.items()))
        if changes or step_of(last.name) != max_steps or not folder.model_has_outlived(last):
            raise InputError(
                f"{last} is damaged: {damage}. The run has no sound checkpoint to resume from. Restore it from a "
                "backup, or choose another output_dir for a new run."
            )
        log.warning("%s is damaged: %s. The model is sound, but the run cannot be trained further.", last, damage)
    if changes:
        raise InputError(
            f"the finished run in {folder.path} has no checkpoint to go on from with this: {'; '.join(changes)}. "
            "Choose another output_dir."
        )


def _stage_prompts(prepared: PreparedRun) -> dict[str, Prompts]:
    return {f"stages.{index}.data": prompts for index, prompts in prepared.stage_data.items()}


def _evaluation_due(prepared: PreparedRun, cursor: TrainingPosition, lines: list[dict[str, Any]]) -> bool:
    made = any(line["step"] == cursor.step and "eval/reward" in line for line in lines)
    return bool(prepared.held_out) and prepared.schedule.evaluates_at(cursor) and not made


def may_change(key: str, prepared: PreparedRun) -> bool:
    """Whether a config key may change when a run resumes."""
    match key.split("."):
        case ["rewards", index, *_, option]:
            return _may_change_in_reward([r for r in prepared.config.rewards if not r.eval_only], int(index), option)
        case ["stages", stage, "rewards", index, *_, option] if int(stage) < len(prepared.config.stages):
            return _may_change_in_reward(prepared.config.stages[int(stage)].rewards or [], int(index), option)
    return _within(key, _MAY_CHANGE)


def _may_change_in_reward(rewards: list[RewardConfig], index: int, option: str) -> bool:
    fn = as_scored(by_name(rewards[index])).fn if index < len(rewards) else None
    return option == "timeout_s" or option in traits(fn).may_change_on_resume


def _stage_keys_to_come(saved: dict[str, Any], prepared: PreparedRun, step: int) -> tuple[str, ...]:
    """Return the keys under `stages` that no step so far depends on, in either the old or the new config."""
    old = [stage["steps"] for stage in saved.get("stages", [])]
    starts = [[0, *itertools.accumulate(old[:-1])], prepared.schedule.stage_starts]
    count = max(map(len, starts))
    later = [n for n in range(1, count + 1) if all(n >= len(each) or each[n] >= step for each in starts)]
    return tuple(key for n in later for key in (f"stages.{n}", f"stages.{n - 1}.steps"))


def config_changes(saved: dict[str, Any], config: Config) -> dict[str, str]:
    """Describe each key in which the config differs from the saved one."""
    old, new = _flat(_comparable(masked_values(with_defaults(saved)))), _flat(_comparable(config.plain()))
    return {
        key: f"{key} (was {old.get(key)!r:.60}, now {new.get(key)!r:.60})"
        for key in old | new
        if _differ(old.get(key), new.get(key)) and not _within(key, _NOT_COMPARED)
    }


def _differ(old: Any, new: Any) -> bool:
    """Compare two values of a config key.

    One secret may replace another. A path counts as the same in the user's folder and in each Ray job's copy of it.
    """
    if is_masked(old) or is_masked(new):
        return not (could_be(str(old), str(new)) or could_be(str(new), str(old)))
    if isinstance(old, dict) and isinstance(new, dict):
        return any(_differ(old.get(key), new.get(key)) for key in old | new)
    if isinstance(old, str) and isinstance(new, str):
        was, now = in_working_copy(old), in_working_copy(new)
        if was and now:
            return was != now
        if now:
            return not old.endswith(now)
        if was:
            return not new.endswith(was)
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return any(map(_differ, old, new))
    return old != new


def _comparable(config: dict[str, Any]) -> dict[str, Any]:
    """Index the rewards by position, and set apart those that are only measured, because they may change."""
    stages = [
        stage | {"rewards": dict(enumerate(stage["rewards"] or ())), "data": None}  # data is compared by its hash
        for stage in config["stages"]
    ]
    return config | {
        "stages": dict(enumerate(stages)),
        "rewards": dict(enumerate(reward for reward in config["rewards"] if not reward["eval_only"])),
        "eval_only_rewards": {reward["name"]: reward for reward in config["rewards"] if reward["eval_only"]},
    }


def _flat(value: Any, key: str = "") -> dict[str, Any]:
    """Flatten a config to dotted keys, and remove differences that have no effect."""
    last = key.rpartition(".")[2]
    if (key == "tools" or last in declared_options("nested")) and isinstance(value, list):
        value = dict(enumerate(value))
    names_a_file = last in ("fn", "reward", *declared_options("files")) or _within(key, ("tools", "environment"))
    if names_a_file and isinstance(value, str) and value.startswith("/"):
        value = Path(value).name  # without its folder, so that a project can move
    if key in _ON_A_CPU and (value is None or (last, value) == ("strategy", "auto")):
        value = _ON_A_CPU[key]
    if last == "stateful":
        value = bool(value)
    if key == "trl.log_completions":
        value = value is not False  # the run folder gets the same whether it is true or unset
    if not isinstance(value, dict):
        return {key: value}
    return {k: v for name, item in value.items() for k, v in _flat(item, f"{key}.{name}" if key else name).items()}


def _within(key: str, sections: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _package_versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
