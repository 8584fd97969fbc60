"""Unsloth's methods for saving and pushing an adapter or a merged model. None of them changes the script's model."""

import logging
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from actors.errors import InputError, suggest
from actors.model.loading import ModelSource, dtype_of, load_adapter, load_base, load_config
from actors.model.merging import merged
from actors.model.quantization import Quantization
from actors.model.saving import check_saved, copy_side_files, side_files
from pipeline.drop_in import hub, model_io
from pipeline.drop_in.user_model import as_peft_model
from pipeline.monitor.notices import notices

log = logging.getLogger("grpo")

_SAVE_METHODS = ("merged_16bit", "merged_4bit", "merged_4bit_forced", "lora")


def save_lora(model: Any, save_directory: str | os.PathLike[str]) -> None:
    adapted = as_peft_model(model)
    if adapted is None:
        raise InputError("the model has no adapter to save. Use model.save_pretrained.")
    model_io.write_adapter(adapted, Path(save_directory).expanduser())


@notices()
def save_pretrained_merged(
    model: Any,
    save_directory: str | os.PathLike[str],
    tokenizer: Any = None,
    save_method: str = "merged_16bit",
    *,
    max_shard_size: int | str = "5GB",
    **more: Any,
) -> None:
    folder, method = Path(save_directory).expanduser().resolve(), _checked(save_method)
    if more:
        log.warning("save_pretrained_merged does not use %s.", ", ".join(more))
    if method == "lora":
        save_lora(model, folder)
    elif str(folder) == model_io.location(model.name_or_path) or (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} holds the base model or an adapter, which a merged model would spoil. Use another.")
    else:
        _write_merged(model, folder, method != "merged_16bit", max_shard_size)
    (tokenizer or model.fast_tokenizer).save_pretrained(folder)


def push_to_hub_merged(
    model: Any,
    repo_id: str,
    tokenizer: Any = None,
    save_method: str = "merged_16bit",
    *,
    token: str | None = None,
    private: bool | None = None,
    commit_message: str | None = None,
    revision: str | None = None,
    tags: list[str] | None = None,
    **more: Any,
) -> Any:
    _checked(save_method)
    repo = hub.open_repo(repo_id, token, private)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_pretrained_merged(model, folder, tokenizer, save_method, **more)
        hub.write_card(folder, repo.rpartition("/")[2], model.name_or_path, None, tags or [])
        return hub.push(folder, repo, commit_message, token, revision)


def save_pretrained_gguf(model: Any, *arguments: Any, **options: Any) -> NoReturn:
    raise InputError(
        "GGUF files are written by llama.cpp, which is not part of ray-grpo. Call model.save_pretrained_merged"
        '("merged", tokenizer), and then run llama.cpp\'s `python convert_hf_to_gguf.py merged`.'
    )


def push_to_hub_gguf(model: Any, *arguments: Any, **options: Any) -> NoReturn:
    save_pretrained_gguf(model)


METHODS = (save_lora, save_pretrained_merged, push_to_hub_merged, save_pretrained_gguf, push_to_hub_gguf)


def _checked(save_method: str) -> str:
    method = str(save_method).lower().replace(" ", "_")
    if method not in _SAVE_METHODS:
        raise InputError(f"save_method {save_method!r} is unknown. {suggest(method, _SAVE_METHODS)}")
    return method


def _write_merged(model: Any, folder: Path, in_4_bits: bool, max_shard_size: int | str) -> None:
    """Merges a second copy on the CPU, as `grpo export` does. A 4-bit base keeps the rounding that it trained with."""
    adapted = as_peft_model(model)
    model, name = adapted or model, model_io.location(model.name_or_path)
    options = model_io.options_of_model(model)
    given = options.get("quantization_config")
    source = ModelSource(name, None, None, options["trust_remote_code"], quantization=given and Quantization(**given))
    shipped = side_files(source)
    with tempfile.TemporaryDirectory() as scratch:
        if not model_io.is_unchanged(model, name, trust_remote_code=source.trust_remote_code):
            source = replace(source, base=f"{scratch}/base")
            model_io.write_base(model, Path(source.base))
        whole = load_base(source, options["dtype"])
        if adapted:
            model_io.write_adapter(adapted, Path(scratch, "adapter"))
            whole = merged(load_adapter(whole.float(), f"{scratch}/adapter").eval())
        # float16 rounds eight times as finely, but a model that is used to bfloat16 may overflow in it.
        dtype = "bfloat16" if "bfloat16" in (options["dtype"], dtype_of(load_config(source), "auto")) else "float16"
        whole.to(getattr(torch, dtype))
        if in_4_bits:
            whole.save_pretrained(f"{scratch}/merged")
            four_bits = Quantization(**given or model_io.nf4(dtype))
            whole = load_base(replace(source, base=f"{scratch}/merged", quantization=four_bits), dtype, packed=True)
        whole.save_pretrained(folder, max_shard_size=max_shard_size)
    if not in_4_bits:
        check_saved(whole, folder)
    copy_side_files(shipped, folder)
