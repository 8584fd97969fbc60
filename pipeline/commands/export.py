"""`grpo export`: a folder that plain transformers and vLLM can load, with a model card."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from actors.errors import InputError, RunError, summary
from actors.masking import masked_values
from actors.model.saving import check_saved, copy_side_files, side_files
from actors.runtime.scratch import scratch_folder
from actors.runtime.storage import StoragePath
from pipeline.commands.trained_model import TrainedModel, load_trained
from pipeline.commands.trained_run import TrainedRun
from pipeline.config.tools import factories
from pipeline.data.config import FROM_ENVIRONMENT
from pipeline.report.model_card import markdown_code, markdown_table, markdown_text, model_card, public_name
from pipeline.report.results import as_rows, caption, heading
from pipeline.report.selection import TEST, role, selections
from pipeline.run_folder.checkpoint_files import copy_model
from pipeline.run_folder.evaluations import Result, read_results

log = logging.getLogger("grpo")

# The card shows only the settings that are named here, because any other could hold something private.
_TRL_KEYS = ("loss_type", "learning_rate", "beta", "num_generations", "max_completion_length", "temperature", "seed")
_LORA_KEYS = ("r", "lora_alpha", "target_modules")


def export(run: TrainedRun, target: StoragePath, dtype: str | None = None) -> None:
    with _staging_folder(target) as folder:
        trained = load_trained(run)
        if dtype and getattr(torch, dtype) != trained.model.dtype:
            if dtype != "float32":
                log.warning("%s rounds small changes away, so some answers may differ from the run's.", dtype)
            trained.model.to(getattr(torch, dtype))
        card = _card(run, trained)
        shipped = side_files(trained.source)
        try:
            trained.model.save_pretrained(folder)
            trained.tokenizer.save_pretrained(folder)
            copy_side_files(shipped, folder)
            (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
        except Exception as error:  # safetensors has an error type of its own for a full disk
            raise RunError(f"cannot write {target} ({summary(error)}). Check the free space.") from None
        check_saved(trained.model, folder)
        for file in folder.glob("*.safetensors"):  # safetensors makes them readable by their owner only
            file.chmod((folder / "README.md").stat().st_mode)


@contextmanager
def _staging_folder(target: StoragePath) -> Iterator[Path]:
    """Give a folder to write in, and move it to the target afterwards, so that half an export never loads.

    A new folder appears in one rename. In an existing folder or an object store, `config.json` arrives last.
    """
    try:
        if not isinstance(target, Path):
            with scratch_folder() as folder:
                yield folder
                copy_model(folder, target)
            return
        nearest = next(path for path in (target, *target.parents) if os.path.lexists(path))
        with tempfile.TemporaryDirectory(prefix=".partial-export-", dir=nearest) as scratch:
            folder = Path(scratch, "model")
            folder.mkdir()
            yield folder
            if nearest != target:
                target.parent.mkdir(parents=True, exist_ok=True)
                folder.rename(target)
            elif len(os.listdir(target)) > 1:
                raise InputError(f"{target} is no longer empty, and nothing is overwritten. Choose another folder.")
            else:
                for file in sorted(folder.iterdir(), key=lambda file: file.name == "config.json"):
                    file.rename(target / file.name)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}. Choose another folder.") from None


def _card(run: TrainedRun, trained: TrainedModel) -> str:
    base = trained.source.base if trained.source.adapter else run.saved["model"]
    method = "A LoRA adapter was trained and merged in" if trained.source.adapter else "Every weight was trained"
    dtype = str(trained.model.dtype).removeprefix("torch.")
    blocks = [
        f"{method}, for {run.cursor.step} steps with ray-grpo. It is {dtype}. See the base model's licence.",
        "## Use",
        "Prompt it as it was trained. `FOLDER` is this folder, or its Hub id.",
        markdown_code(_usage(run, trained), "python"),
        f"With vLLM: `vllm serve FOLDER --dtype {dtype}`. In lower precision, some answers may differ.",
    ]
    if trained.preamble and trained.preamble[0]["role"] == "system":
        blocks += ["## System prompt", markdown_code(trained.preamble[0]["content"])]
    if run.config.has_episodes:
        blocks += ["## Tools", markdown_text(_tools(run.saved))]
    blocks += ["## Evaluation", *_evaluation(run)]
    blocks += ["## Rewards", _rewards_table(run.saved["rewards"])]
    for number, stage in enumerate(run.saved.get("stages") or (), 1):
        length = f"for {stage['steps']} steps" if stage["steps"] else "to the end"
        data = f", on {public_name(stage['data']['train']['path'])}" if stage.get("data") else ""
        weights = "".join(f", {name} weighted {weight:g}" for name, weight in (stage.get("weights") or {}).items())
        blocks.append(markdown_text(f"Stage {number} ran {length}{data}{weights}."))
        if stage.get("rewards"):
            blocks.append(_rewards_table(stage["rewards"]))
    blocks += ["## Settings", _settings_table(run.saved)]
    return model_card(base, f"{public_name(base)}, trained with GRPO", blocks)


def _evaluation(run: TrainedRun) -> list[str]:
    """Say which prompts chose these weights and which tested them, and then give every result, tests first."""
    chosen_by, weights = selections(run.folder, run.cursor.step), run.fingerprint
    results = [each for each in read_results(run.folder).values() if weights in (one.weights for one in each.models)]
    results.sort(key=lambda result: not role(result, chosen_by).startswith(TEST))
    tests = dict.fromkeys(heading(result) for result in results if role(result, chosen_by).startswith(TEST))
    if not tests:
        log.info("The model card has no test. To give it one, first run grpo eval on these weights with new prompts.")
    lines = list(map(str, chosen_by)) or ["The run did not choose this model by its held-out results."]
    lines.append(f"Tested on {'; '.join(tests)}." if tests else "No test was recorded.")
    compared = dict.fromkeys(heading(result) for result in results if not result.is_against_base)
    if compared:
        lines.append(
            f"It was compared with other trained models on {'; '.join(compared)}. If that is why it was picked, its "
            "results there are optimistic."
        )
    blocks = ["\n".join(f"- {markdown_text(line)}" for line in lines)]
    for result in (_without_paths(result, weights) for result in results):
        blocks.append(f"### {markdown_text(f'{heading(result)}: {role(result, chosen_by)}')}")
        blocks += [markdown_table(as_rows(result)), markdown_text(caption(result))]
    return blocks


def _without_paths(result: Result, weights: str) -> Result:
    """Rename the models of a comparison, because the user named them by their folders."""
    if result.is_against_base:
        return result
    names = ["this model" if each.weights == weights else f"model {n}" for n, each in enumerate(result.models, 1)]
    models = [each.model_copy(update={"name": name}) for each, name in zip(result.models, names, strict=True)]
    return result.model_copy(update={"models": models})


def _usage(run: TrainedRun, trained: TrainedModel) -> str:
    """Return Python code that prompts the exported model as training did."""
    trl = run.config.trl
    trust = ", trust_remote_code=True" if trl.trust_remote_code else ""
    lines = [
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n",
        f'tokenizer = AutoTokenizer.from_pretrained("FOLDER"{trust})',
        f'model = AutoModelForCausalLM.from_pretrained("FOLDER"{trust})',
    ]
    if trained.is_chat:
        messages = [*trained.preamble, {"role": "user", "content": "QUESTION"}]
        given = {"add_generation_prompt": True} | masked_values(trl.chat_template_kwargs or {})
        options = "".join(f"{name}={value!r}, " for name, value in given.items())
        if run.config.has_episodes:
            lines.append("tools = []  # add the tools that it was trained with, as functions or as JSON schemas")
            options += "tools=tools or None, "
        lines += ["messages = [", *(f"    {message!r}," for message in messages), "]"]
        lines.append(f'inputs = tokenizer.apply_chat_template(messages, {options}return_tensors="pt")')
    else:
        lines.append('inputs = tokenizer("QUESTION", return_tensors="pt")')
    stops = list(trl.generation_kwargs.all_stop_strings)
    stopping = f", stop_strings={stops!r}, tokenizer=tokenizer" if stops else ""
    lines.append(f"output = model.generate(**inputs, max_new_tokens={trl.max_completion_length}{stopping})")
    if run.config.has_episodes and getattr(trained.tokenizer, "response_template", None):
        lines.append('prompt = inputs["input_ids"][0].tolist()')
        lines.append("print(tokenizer.parse_response(output[0, len(prompt) :].tolist(), prefix=prompt, tools=tools))")
    else:
        lines.append('print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))')
    return "\n".join(lines)


def _tools(saved: dict[str, Any]) -> str:
    """Only their names are known, because an export runs none of the run's code."""
    tools, environments = saved.get("tools") or (), factories(saved.get("environment")).values()
    offered = [*map(_code_name, tools), *(f"the methods of {_code_name(each)}" for each in environments)]
    return (
        f"It was trained to call {', '.join(offered)}. Their code is not in this folder. Carry out the tool_calls of "
        "each reply, add the reply and a message with the role tool for each result, and generate again."
    )


def _code_name(source: str) -> str:
    """A Python object is stored as "<callable NAME>"."""
    return source.removeprefix("<callable ").removesuffix(">") if source.startswith("<") else public_name(source)


def _settings_table(saved: dict[str, Any]) -> str:
    train = saved["data"]["train"]
    settings = {"data.train": public_name([each["path"] for each in train] if type(train) is list else train["path"])}
    if settings["data.train"] == FROM_ENVIRONMENT:
        settings["data.train"] = "none; the environment wrote the tasks"
    settings |= {f"trl.{key}": saved["trl"][key] for key in _TRL_KEYS}
    settings["rollout.completions_per_step"] = saved["rollout"]["completions_per_step"]
    settings |= {f"lora.{key}": json.dumps(saved["lora"][key]) for key in _LORA_KEYS if (saved["lora"] or {}).get(key)}
    if saved["trl"]["model_init_kwargs"].get("quantization_config"):
        settings["base model"] = "quantised for training, and dequantised for the merge"
    settings |= saved["run"].get("packages", {})
    return markdown_table([["Key", "Value"], *([key, str(value)] for key, value in settings.items())])


def _rewards_table(rewards: list[dict[str, Any]]) -> str:
    rows = [["Name", "Function", "Weight"]]
    for reward in rewards:
        function = _code_name(reward["fn"])
        rows.append([reward["name"], function, "measured only" if reward.get("eval_only") else f"{reward['weight']:g}"])
    return markdown_table(rows)
