"""`grpo export`: a folder that plain transformers and vLLM load."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from actors.errors import InputError, RunError, summary
from actors.model.saving import check_saved, copy_side_files, side_files
from actors.runtime.scratch import scratch_folder
from actors.runtime.storage import StoragePath, listing, locate
from pipeline.commands.eval import kept_result
from pipeline.commands.trained_run import TrainedRun
from pipeline.run_folder.checkpoint_files import copy_model

log = logging.getLogger("grpo")


def free_place(name: str) -> StoragePath:
    try:
        target = locate(name)
        is_taken = target.is_file() or bool(listing(target))
    except (ValueError, OSError) as error:
        raise InputError(f"cannot export there: {error}.") from None
    if is_taken:
        raise InputError(f"{target} is not an empty folder, and nothing is overwritten. Remove it, or choose another.")
    return target


def export(run: TrainedRun, target: StoragePath, dtype: str | None = None) -> None:
    with _made_whole(target) as folder:
        import torch

        from pipeline.commands.model_card import model_card
        from pipeline.commands.trained_model import load_trained

        trained, evaluation = load_trained(run), kept_result(run)
        if dtype and getattr(torch, dtype) != trained.model.dtype:
            if dtype != "float32":
                log.warning("%s rounds small changes away, so some answers may differ from the run's.", dtype)
            trained.model.to(getattr(torch, dtype))
        if evaluation is None:
            log.info("The model card has no evaluation. It gets one if grpo eval has run on these weights.")
        card, shipped = model_card(run, trained, evaluation), side_files(trained.source)
        try:
            trained.model.save_pretrained(folder)
            trained.tokenizer.save_pretrained(folder)
            copy_side_files(shipped, folder)
            (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
        except Exception as error:  # safetensors has an error of its own for a full disk
            raise RunError(f"cannot write {target} ({summary(error)}). Check the free space.") from None
        check_saved(trained.model, folder)
        for file in folder.glob("*.safetensors"):  # they come out readable by their owner only
            file.chmod((folder / "README.md").stat().st_mode)


@contextmanager
def _made_whole(target: StoragePath) -> Iterator[Path]:
    """A new folder appears at once. In an empty one, or an object store, the config that makes it load comes last."""
    try:
        if not isinstance(target, Path):
            with scratch_folder() as folder:
                yield folder
                copy_model(folder, target)
            return
        near = next(path for path in (target, *target.parents) if os.path.lexists(path))
        with tempfile.TemporaryDirectory(prefix=".partial-export-", dir=near) as scratch:
            (folder := Path(scratch, "model")).mkdir()
            yield folder
            if near != target:
                target.parent.mkdir(parents=True, exist_ok=True)
                folder.rename(target)
            elif len(os.listdir(target)) > 1:
                raise InputError(f"{target} is no longer empty, and nothing is overwritten. Choose another folder.")
            else:
                for file in sorted(folder.iterdir(), key=lambda file: file.name == "config.json"):
                    file.rename(target / file.name)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}. Choose another folder.") from None
