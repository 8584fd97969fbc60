"""Writes the model card, and pushes a model to the Hugging Face Hub."""

from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from actors.errors import InputError, summary
from actors.runtime.storage import StoragePath, atomic_write
from pipeline.report.model_card import markdown_text, model_card, public_name


def open_repo(name: str, token: str | None, private: bool | None) -> str:
    """Creates the repository if need be, as TRL does at the start, and checks that the token can write to it."""
    token = token or get_token()
    if not token:
        raise InputError("push_to_hub needs a Hugging Face token. Run `hf auth login`, or remove push_to_hub.")
    api = HfApi(token=token)
    try:
        repo = api.create_repo(name, private=private, exist_ok=True).repo_id
        _check_write_access(api, repo)
    except Exception as error:
        raise InputError(
            f"push_to_hub cannot write to {name} on the Hub ({summary(error)}). Check its name, and run "
            "`hf auth login` with a token that may write to it. Or remove push_to_hub."
        ) from None
    return repo


def _check_write_access(api: HfApi, repo: str) -> None:
    """This is a separate check because creating an existing repository succeeds with any token that can read it."""
    try:
        api.auth_check(repo, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code != HTTPStatus.NOT_FOUND:  # A 404 means that the server has no such check.
            raise


def write_card(folder: StoragePath, name: str, base: str, dataset: str | None, tags: list[str]) -> None:
    text = markdown_text(f"{public_name(base) or 'A language model'}, fine-tuned with GRPO by ray-grpo.")
    card = model_card(base, name, [text], tags, model_name=name, datasets=dataset)
    atomic_write(folder / "README.md", card.encode())


def push(folder: Path, repo: str, message: str | None, token: str | None, revision: str | None) -> Any:
    api = HfApi(token=token or None)
    if revision:
        api.create_branch(repo, branch=revision, exist_ok=True)
    return api.upload_folder(repo_id=repo, folder_path=folder, commit_message=message, revision=revision)
