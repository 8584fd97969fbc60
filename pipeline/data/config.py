"""The `data` section of the config."""

from collections.abc import Iterable, Sized
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    PrivateAttr,
    Tag,
    field_validator,
    model_validator,
)

from actors.config import Section
from actors.runtime.storage import RemotePath
from pipeline.data.table import folded

USUAL_SPLITS = {"train": ("train",), "eval": ("validation", "test")}
FROM_ENVIRONMENT = "<environment>"  # stands for `data.train` where an environment's `reset` writes every prompt
# A set's metrics are eval/NAME/…, beside the metrics of all sets that start with these words.
_METRIC_GROUPS = ("rewards", "reward_failures", "completions", "judges", "logged", "time", "tools")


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
        if not (isinstance(path, Iterable) or (isinstance(path, Sized) and hasattr(path, "__getitem__"))):
            raise ValueError(f"should be a file, a folder, a Hub id or a dataset, not {path!r:.80}")
        return path


class DataSet(DataSource):
    """One of several sources that are mixed for training, or that are measured apart in evaluation."""

    name: str = Field(default="", coerce_numbers_to_str=True)
    weight: NonNegativeFloat | None = None
    prompt_column: str | None = None

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not name.isprintable() or name.partition("/")[0] in _METRIC_GROUPS:
            raise ValueError(f"{name!r} cannot be part of a metric's name; choose another")
        return name


def _with_names(sets: list[DataSet]) -> list[DataSet]:
    """A set without a name is named after its file, or after its subset, sheet or split where those tell sets apart."""
    files = [PurePath(each.names[0].partition("?")[0]).name.partition(".")[0] if each.names else "" for each in sets]
    named: dict[str, DataSet] = {}
    for index, (each, file) in enumerate(zip(sets, files, strict=True)):
        name = each.name or (file if files.count(file) == 1 else each.subset or each.sheet or each.split)
        if not name or name in _METRIC_GROUPS or name in named:
            raise ValueError(f"set {index} needs a name of its own; give it one, as in {{name: maths, path: …}}")
        named[name] = each.model_copy(update={"name": name})
    if all(each.weight == 0 for each in sets):
        raise ValueError("every weight is 0; give one set a weight")
    return list(named.values())


def lists_sets(value: Any, prompt_column: Any = "prompt") -> bool:
    """Whether a value is a list of sets, and not a list of files or of rows in memory."""
    if not isinstance(value, list):
        return False
    mappings = [item for item in value if type(item) is dict]
    is_row = any(folded(key) == folded(prompt_column).partition(".")[0] for item in mappings[:1] for key in item)
    return not is_row and any("path" in item for item in mappings)


# The tags are in brackets, so that error messages leave them out of a key.
Sources = Annotated[
    Annotated[DataSource, Tag("[one]")] | Annotated[list[DataSet], AfterValidator(_with_names), Tag("[several]")],
    Discriminator(lambda value: "[several]" if lists_sets(value) else "[one]"),
]


def is_stream(sources: Sources) -> bool:
    return isinstance(sources, DataSource) and not isinstance(sources.path, Sized)


class DataConfig(Section):
    """Where the prompts come from, and how a row becomes a prompt."""

    train: Sources
    eval: Sources | None = None
    eval_fraction: float | None = Field(default=None, ge=0, lt=1)
    prompt_column: str = "prompt"
    system_prompt: str | None = None
    few_shot: list[dict[str, Annotated[str, Field(coerce_numbers_to_str=True)] | list[dict[str, Any]]]] | None = None
    chat: bool | None = None
    max_prompt_tokens: PositiveInt | None = None
    max_eval_prompts: PositiveInt | None = None

    _has_environment: bool = PrivateAttr(default=False)

    @field_validator("few_shot")
    @classmethod
    def _validate_few_shot(cls, messages: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        role, unanswered = "user", 0
        for index, message in enumerate(messages or ()):
            if message.get("tool_calls"):
                message.setdefault("content", "")
            if message.get("role") != role or not isinstance(message.get("content"), str):
                raise ValueError(
                    f"message {index + 1} should be {{role: {role}, content: …}}; the user and the assistant take "
                    "turns, each tool call gets a result, and a system message goes in data.system_prompt"
                )
            unanswered = unanswered - 1 if role == "tool" else len(message.get("tool_calls") or ())
            role = "tool" if unanswered else "user" if role == "assistant" else "assistant"
        if role != "user":
            raise ValueError("ends too early; add the assistant's answer")
        return messages

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        for key in ("system_prompt", "few_shot"):
            if getattr(self, key) and self.chat is False:
                raise ValueError(f"{key} needs the chat template; remove it or `chat: false`")
        if self.eval and self.eval_fraction:
            raise ValueError("eval and eval_fraction both give held-out prompts; remove one")
        if isinstance(self.eval, list) and any(each.weight is not None for each in self.eval):
            raise ValueError("a set of eval has a weight, but evaluation counts every prompt once; remove it")
        return self

    @property
    def eval_sets(self) -> dict[str, DataSet]:
        """The source of each held-out set that has a name."""
        sources = self.train if self.eval_fraction else self.eval
        return {each.name: each for each in sources} if isinstance(sources, list) else {}

    @property
    def has_environment(self) -> bool:
        """If so, `reset` makes a task of a row's columns, and the row needs no prompt. The whole config sets this."""
        return self._has_environment

    def with_prompt_column(self, column: str | None) -> Self:
        return self.model_copy(update={"prompt_column": column or self.prompt_column})

    @property
    def makes_text_a_chat(self) -> bool:
        return bool(self.chat or self.system_prompt or self.few_shot)

    @property
    def leading_messages(self) -> list[dict[str, Any]]:
        """The system prompt and the few-shot examples, which precede every prompt."""
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        return system + (self.few_shot or [])
