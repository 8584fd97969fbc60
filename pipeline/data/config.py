"""The `data` section of the config."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from actors.config import Section
from actors.runtime.storage import RemotePath

USUAL_SPLITS = {"train": ("train",), "eval": ("validation", "test")}


class DataSource(Section):
    """Where rows come from: files, folders, Hub ids, or a dataset in memory."""

    path: Any
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    sheet: str | None = Field(default=None, coerce_numbers_to_str=True)
    encoding: str | None = None

    @property
    def names(self) -> list[str]:
        """The source's files, folders or Hub ids. Rows in memory have none."""
        paths = self.path if isinstance(self.path, list) else [self.path]
        return paths if all(isinstance(path, str) for path in paths) else []

    def __str__(self) -> str:
        names = [str(RemotePath(name)) if "://" in name else name for name in self.names]  # This drops credentials.
        return f"{', '.join(names) or f'the {type(self.path).__name__}':.200}"

    @model_validator(mode="before")
    @classmethod
    def _expand_path(cls, source: Any) -> Any:
        return source if type(source) is dict else {"path": source}

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding; give one such as cp1251 or shift_jis") from None
        return encoding

    @field_validator("path")
    @classmethod
    def _validate_path(cls, path: Any) -> Any:
        if (isinstance(path, str | None) and not path) or (isinstance(path, list) and "" in path):
            raise ValueError("is empty; give a file, a folder or a Hub id")
        if not isinstance(path, str) and not (hasattr(path, "__len__") and hasattr(path, "__getitem__")):
            raise ValueError(f"should be a file, a folder, a Hub id or a dataset with a length, not {path!r:.80}")
        return path


class DataConfig(Section):
    """Where the prompts come from, and how a row becomes a prompt."""

    train: DataSource
    eval: DataSource | None = None
    eval_fraction: float | None = Field(default=None, ge=0, lt=1)
    prompt_column: str = "prompt"
    system_prompt: str | None = None
    few_shot: list[dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]]] | None = None
    chat: bool | None = None
    max_prompt_tokens: PositiveInt | None = None
    max_eval_prompts: PositiveInt | None = None

    @field_validator("few_shot")
    @classmethod
    def _validate_few_shot(cls, messages: list[dict[str, str]] | None) -> list[dict[str, str]] | None:
        for index, message in enumerate(messages or ()):
            role = ("user", "assistant")[index % 2]
            if message.get("role") != role or "content" not in message:
                raise ValueError(
                    f"message {index + 1} should be {{role: {role}, content: …}}; the user and the assistant take "
                    "turns, and a system message goes in data.system_prompt"
                )
        if messages and len(messages) % 2:
            raise ValueError("ends with a user's message; add the assistant's answer to it")
        return messages

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        for key in ("system_prompt", "few_shot"):
            if getattr(self, key) and self.chat is False:
                raise ValueError(f"{key} needs the chat template; remove it or `chat: false`")
        if self.eval and self.eval_fraction:
            raise ValueError("eval and eval_fraction both give held-out prompts; remove one")
        return self

    @property
    def makes_text_a_chat(self) -> bool:
        return bool(self.chat or self.system_prompt or self.few_shot)

    @property
    def leading_messages(self) -> list[dict[str, str]]:
        """The system prompt and the few-shot examples, which precede every prompt."""
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        return system + (self.few_shot or [])
