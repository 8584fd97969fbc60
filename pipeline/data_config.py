"""The `data` section of the config."""

from typing import Any, Self

from pydantic import PositiveInt, field_validator, model_validator

from actors.section import Section


class DataSource(Section):
    path: Any
    subset: str | None = None
    split: str | None = None

    @field_validator("path")
    @classmethod
    def _name_or_rows(cls, path: Any) -> Any:
        if isinstance(path, str | None) and not path:
            raise ValueError("is empty; give a file, a folder or a Hub id")
        if not isinstance(path, str) and not (hasattr(path, "__len__") and hasattr(path, "__getitem__")):
            raise ValueError(f"should be a file, a folder, a Hub id or a dataset with a length, not {path!r:.80}")
        return path


class DataConfig(Section):
    train: DataSource
    eval: DataSource | None = None
    prompt_column: str = "prompt"
    system_prompt: str | None = None
    chat: bool | None = None
    max_prompt_tokens: PositiveInt | None = None
    max_eval_prompts: PositiveInt | None = None

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _path_alone(cls, source: Any) -> Any:
        return source if source is None or type(source) is dict else {"path": source}

    @model_validator(mode="after")
    def _system_prompt_needs_chat(self) -> Self:
        if self.system_prompt and self.chat is False:
            raise ValueError("system_prompt needs the chat template; remove it or `chat: false`")
        return self
