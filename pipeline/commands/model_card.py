"""The README of an exported model. It names what it takes from the config, so no key, URL or path gets in."""

import json
import re
from pathlib import PurePath
from typing import Any

from actors.masking import masked, masked_values
from pipeline.commands.comparison import as_rows, caption
from pipeline.commands.trained_model import TrainedModel
from pipeline.commands.trained_run import TrainedRun
from pipeline.config import yaml_text
from pipeline.text import escaped

_TRL = ("loss_type", "learning_rate", "beta", "num_generations", "max_completion_length", "temperature", "seed")
_LORA = ("r", "lora_alpha", "target_modules")


def model_card(run: TrainedRun, trained: TrainedModel, evaluation: dict[str, Any] | None) -> str:
    saved = run.saved
    base = trained.source.base if trained.source.adapter else saved["model"]
    header: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    header |= {"tags": ["grpo", "ray-grpo"]} | ({"base_model": base} if _public(base) == base else {})
    what = "A LoRA adapter was trained and merged in" if trained.source.adapter else "Every weight was trained"
    dtype = str(trained.model.dtype).removeprefix("torch.")
    parts = [
        f"---\n{yaml_text.dump(header)}---",
        f"# {_text(_public(base))}, trained with GRPO",
        f"{what}, for {run.cursor.step} steps with ray-grpo. It is {dtype}. See the base model's licence.",
        "## Use",
        "Prompt it as it was trained. `FOLDER` is this folder, or its Hub id.",
        _fenced(_usage(run, trained), "python"),
        f"With vLLM: `vllm serve FOLDER --dtype {dtype}`. In lower precision, some answers may differ.",
    ]
    for message in trained.preamble[:1]:
        parts += ["## System prompt", _fenced(message["content"])] if message["role"] == "system" else []
    parts += ["## Evaluation"]
    parts += [_table(as_rows(evaluation)), _text(caption(evaluation))] if evaluation else ["None was recorded."]
    parts += ["## Rewards", _rewards(saved["rewards"])]
    for number, stage in enumerate(saved.get("stages") or (), 1):
        length = f"for {stage['steps']} steps" if stage["steps"] else "to the end"
        data = f", on {_public(stage['data']['train']['path'])}" if stage.get("data") else ""
        weights = "".join(f", {name} weighted {weight:g}" for name, weight in (stage.get("weights") or {}).items())
        parts += [_text(f"Stage {number} ran {length}{data}{weights}.")]
        parts += [_rewards(stage["rewards"])] if stage.get("rewards") else []
    parts += [
        "## Settings",
        _table([["Key", "Value"], *([key, str(value)] for key, value in _settings(saved).items())]),
    ]
    return "\n\n".join(parts) + "\n"


def _usage(run: TrainedRun, trained: TrainedModel) -> str:
    trl = run.config.trl
    trust = ", trust_remote_code=True" if trl.trust_remote_code else ""
    lines = [
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        f'tokenizer = AutoTokenizer.from_pretrained("FOLDER"{trust})',
        f'model = AutoModelForCausalLM.from_pretrained("FOLDER"{trust})',
    ]
    if trained.is_chat:
        messages = [*trained.preamble, {"role": "user", "content": "QUESTION"}]
        given = {"add_generation_prompt": True} | masked_values(trl.chat_template_kwargs or {})
        options = "".join(f"{name}={value!r}, " for name, value in given.items())
        lines += ["messages = [", *(f"    {message!r}," for message in messages), "]"]
        lines += [f'inputs = tokenizer.apply_chat_template(messages, {options}return_tensors="pt")']
    else:
        lines += ['inputs = tokenizer("QUESTION", return_tensors="pt")']
    lines += [
        f"output = model.generate(**inputs, max_new_tokens={trl.max_completion_length})",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n".join(lines)


def _settings(saved: dict[str, Any]) -> dict[str, Any]:
    settings = {"data.train": _public(saved["data"]["train"]["path"])}
    settings |= {f"trl.{key}": saved["trl"][key] for key in _TRL}
    settings["rollout.completions_per_step"] = saved["rollout"]["completions_per_step"]
    settings |= {f"lora.{key}": json.dumps(saved["lora"][key]) for key in _LORA if (saved["lora"] or {}).get(key)}
    if saved["trl"]["model_init_kwargs"].get("quantization_config"):
        settings["base model"] = "quantised for training, and dequantised for the merge"
    return settings | saved["run"].get("packages", {})


def _rewards(rewards: list[dict[str, Any]]) -> str:
    weights = ["measured only" if reward.get("eval_only") else f"{reward['weight']:g}" for reward in rewards]
    rows = [[reward["name"], _function(reward["fn"]), weight] for reward, weight in zip(rewards, weights, strict=True)]
    return _table([["Name", "Function", "Weight"], *rows])


def _function(fn: str) -> str:
    return _public(fn) if not fn.startswith("<") else fn.removeprefix("<callable ").removesuffix(">")


def _public(name: str | list[str]) -> str:
    """A Hub id or a built-in's name as it is, and of a path or a URI only the last part."""
    if isinstance(name, list):
        return ", ".join(map(_public, name))
    return name if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) else PurePath(name.partition("?")[0]).name


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&!#~$]", r"\\\g<0>", escaped(" ".join(masked(text).split())))


def _table(rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{escaped(masked(text))}\n{fence}"
