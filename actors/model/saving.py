"""Saving a model with all its weights, and with the files that came with it."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from actors.errors import RunError
from actors.model.loading import ModelSource, find_file, weight_mismatch
from actors.model.weight_files import Shapes, shapes, weight_files

# transformers writes the rest itself. Other files in a folder are the user's, and may be private.
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md", "USAGE_POLICY")


def side_files(source: ModelSource) -> dict[str, Path]:
    """The model's files other than weights, config and tokenizer, by name. An adapter's files override the base's."""
    names = (*_PROCESSOR_FILES, *_LICENCE_FILES)
    with ThreadPoolExecutor(len(names)) as threads:  # each may be a request to the Hub
        files = threads.map(partial(find_file, source), names)
    found = {name: file for name, file in zip(names, files, strict=True) if file}
    for name in set(found) & set(_PROCESSOR_FILES):
        classes = json.dumps(json.loads(found[name].read_bytes()).get("auto_map", {}))
        modules = [f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', classes)]
        found |= {module: file for module in modules if (file := find_file(source, module))}
    return found


def copy_side_files(files: dict[str, Path], folder: Path) -> None:
    for name, file in files.items():
        shutil.copyfile(file, folder / name)


def saved_layers(model: Any) -> list[dict[str, Any]]:
    """The weights that `save_pretrained` keeps, a layer at a time. Those that are joined on saving share a layer.

    Tied weights appear once, under the name that the others are tied to.
    """
    state = model.state_dict(keep_vars=True)
    ignored, tied = model._keys_to_ignore_on_save or (), getattr(model, "all_tied_weights_keys", None) or ()
    names: dict[int, str] = {}
    for name in sorted(state, key=lambda name: name in tied):
        if name not in ignored:
            names.setdefault(id(state[name]), name)
    layers: dict[str, dict[str, Any]] = {}
    for name, weight in state.items():
        if names.get(id(weight)) == name:
            block = re.match(r".*?\.\d+\.", name)
            layers.setdefault(block[0] if block else name.rpartition(".")[0], {})[name] = weight
    return list(layers.values())


def check_saved(model: Any, folder: Path) -> None:
    check_shapes(model, shapes(weight_files(folder)))


def check_shapes(model: Any, saved: Shapes) -> None:
    """Check that tensors of these shapes load. transformers can lose weights when it renames and splits them."""
    if problem := weight_mismatch(model, saved):
        raise RunError(f"transformers does not save this {type(model).__name__} so that it loads again: {problem}.")
