"""The model card, and pushing a model to the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard, ModelCardData, get_token

from actors.errors import InputError


def require_token(token: str | None) -> None:
    if not (token or get_token()):
        raise InputError("push_to_hub needs a Hugging Face token. Run `hf auth login`, or remove push_to_hub.")


def write_card(folder: Path, name: str, base: str, dataset: str | None, tags: list[str]) -> None:
    on_the_hub = base if base and not Path(base).is_absolute() else None
    data = ModelCardData(
        base_model=on_the_hub, datasets=dataset, library_name="transformers", model_name=name, tags=[*tags, "grpo"]
    )
    text = f"# {name}\n\n{on_the_hub or 'A language model'}, fine-tuned with GRPO by ray-grpo.\n"
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n{text}").save(folder / "README.md")


def push(folder: Path, args: Any, message: str | None, token: str | None, revision: str | None) -> Any:
    api = HfApi(token=token or args.hub_token)
    name = args.hub_model_id or Path(args.output_dir).resolve().name
    repo = api.create_repo(name, private=args.hub_private_repo, exist_ok=True)
    revision = revision or args.hub_revision
    return api.upload_folder(repo_id=repo.repo_id, folder_path=folder, commit_message=message, revision=revision)
