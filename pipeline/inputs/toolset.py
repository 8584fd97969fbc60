"""Describes a run's tools for the model, and checks that its template and parser can carry a call and a result."""

import copy
import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actors.environments.calls import Outcome
from actors.environments.loading import environment_class, load_tool, loading, tool_methods
from actors.errors import InputError, RunError, sentence, suggest
from actors.generation.completion_reader import CompletionReader
from actors.scoring.checks import check_can_be_sent
from actors.types import Prompt
from pipeline.config.schema import Config
from pipeline.config.tools import factories, key_of
from pipeline.inputs.tool_text import TemplateRefusalError, ToolText, result_message

Schema = dict[str, Any]
_COLUMN = "environment"
_SAMPLE_VALUES = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}
_SAMPLE_RESULT = "RESULT"
_LONGEST_SAMPLE = 10**6  # tokens


@dataclass(frozen=True)
class Toolset:
    """What the model is offered. The callables themselves are loaded where they run."""

    schemas: dict[str | None, list[Schema]]  # by the environment's name; with one environment or none, that is None
    has_environment: bool
    rewarding: dict[str | None, str]  # the class of each environment that has `get_reward`
    chat_template: str | None  # replaces a template that would change earlier turns when a result is added
    text: ToolText

    def environment_of(self, columns: Mapping[str, Any], where: str) -> str | None:
        if None in self.schemas:
            return None
        name = columns.get(_COLUMN)
        if not isinstance(name, str) or name not in self.schemas:
            advice = suggest(str(name), map(str, self.schemas))
            raise InputError(f"{where}: the column {_COLUMN!r} should name an environment, not {name!r:.80}. {advice}")
        return name

    def template_options(self, columns: Mapping[str, Any], where: str) -> dict[str, Any]:
        """What the chat template gets for this row. Llama's would describe tools even for an empty list."""
        return {"tools": self.schemas[self.environment_of(columns, where)] or None, "chat_template": self.chat_template}

    def reset_arguments(self, prompt: Any, columns: Mapping[str, Any]) -> dict[str, Any]:
        """The row as TRL passes it to `reset`, without the column that chose the environment."""
        row = {"prompt": prompt} | {k: v for k, v in columns.items() if k != _COLUMN or None in self.schemas}
        return copy.deepcopy(row)  # an environment may keep a column as its state, and change it


@dataclass(frozen=True)
class SampleCall:
    """A call that has been through the template and the parser. The tool itself is not called."""

    written: str  # the model's turn
    parsed: dict[str, Any]  # its name and arguments
    result: str  # what stands between that turn and the next


def inspect_tools(config: Config, tokenizer: Any) -> Toolset | None:
    """Load the tools and environments to check them. The tokenizer gets TRL's parser and template, if it needs them."""
    if not config.has_episodes:
        return None
    shared = []
    for index, source in enumerate(config.tools):
        with loading(f"tools.{index}", config.search_path):
            tool = load_tool(source)
            check_can_be_sent(source)
            shared.append(_schema(tool))
            _run_check(tool)
    schemas: dict[str | None, list[Schema]] = {} if config.environment is not None else {None: shared}
    rewarding = {}
    for name, source in factories(config.environment).items():
        with loading(key_of(name), config.search_path):
            kind = environment_class(source)
            check_can_be_sent(source)
            if not callable(getattr(kind, "reset", None)):
                raise InputError(f"{kind.__name__} has no method reset. Add `def reset(self, **row)`.")
            schemas[name] = [*shared, *map(_schema, tool_methods(kind).values())]
            if hasattr(kind, "get_reward"):
                rewarding[name] = kind.__name__
    for offered in schemas.values():
        for tool, count in Counter(schema["function"]["name"] for schema in offered).items():
            if count > 1:
                raise InputError(f"tools: two tools have the name {tool!r}, so a call could mean either. Rename one.")
    template = _template_for_tools(config, tokenizer) if any(schemas.values()) else None
    tokenizer.chat_template = template or tokenizer.chat_template  # checkpoints then have the one that was trained on
    toolset = Toolset(schemas, config.environment is not None, rewarding, template, ToolText(tokenizer))
    try_sample_call(toolset, config, tokenizer)
    return toolset


def try_sample_call(
    toolset: Toolset, config: Config, tokenizer: Any, stop_ids: Sequence[int] = ()
) -> SampleCall | None:
    """Refuse a parser that cannot read what the template writes, since no tool would ever be called."""
    offered = [(schema["function"], schemas) for schemas in toolset.schemas.values() for schema in schemas]
    if not offered:
        return None
    tool, schemas = max(offered, key=lambda each: bool(each[0]["parameters"]["properties"]))
    name, arguments = tool["name"], {key: _sample_value(each) for key, each in tool["parameters"]["properties"].items()}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    options = (config.trl.chat_template_kwargs or {}) | {"tools": schemas}
    try:
        prompt, ids = toolset.text.written_ids([{"role": "user", "content": "Call a tool."}], [turn], options)
        results = [result_message(name, Outcome(_SAMPLE_RESULT))]
        result_ids = toolset.text.result_ids(results, options, stop_ids, _LONGEST_SAMPLE)
    except TemplateRefusalError as error:
        raise InputError(
            f"a sample call of {name} cannot be written: {error}. Give the tool simpler parameters, or set "
            "tokenizer.chat_template."
        ) from None
    except RunError as error:
        raise InputError(str(error)) from None

    message = CompletionReader(tokenizer).content(Prompt(tuple(prompt), is_chat=True), ids, tools=schemas)[0]
    assert isinstance(message, dict)
    found = [each.get("function") for each in message.get("tool_calls") or () if each.get("type") == "function"]
    parsed, written = found[0] if len(found) == 1 and found[0] else {}, tokenizer.decode(ids)
    given = parsed.get("arguments")
    if parsed.get("name") != name or not isinstance(given, Mapping) or given.keys() != arguments.keys():
        raise InputError(
            f"no tool would ever be called: the chat template writes a call of {name} as {written!r:.300}, and the "
            f"parser reads that as {message!r:.300}. Set tokenizer.response_template to a parser for this template."
        )
    return SampleCall(written, parsed, tokenizer.decode(result_ids))


def _sample_value(parameter: Schema) -> Any:
    if parameter.get("enum"):
        return parameter["enum"][0]
    kind = parameter.get("type")
    return _SAMPLE_VALUES.get(str(kind[0] if isinstance(kind, list) else kind), "text")


def _schema(tool: Any) -> Schema:
    from transformers.utils import get_json_schema

    if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
        raise InputError(f"a tool has to be a function or a method, not a {type(tool).__name__}. Wrap it in one.")
    try:
        schema: Schema = get_json_schema(tool)
    except Exception as error:
        raise InputError(
            f"{tool.__qualname__} cannot be described to the model: {sentence(error)} A tool needs type hints and a "
            "Google-style docstring with an Args section. A method that is no tool needs a name that starts with _."
        ) from None
    return schema


def _run_check(tool: Any) -> None:
    """A tool may have a function `check`, which says before the run that it cannot work here."""
    try:
        getattr(tool, "check", lambda: None)()
    except ValueError as error:
        raise InputError(sentence(error)) from None


def _template_for_tools(config: Config, tokenizer: Any) -> str | None:
    """Make TRL's checks of the template and the parser. Returns the template to use instead, if any."""
    from trl import chat_template_utils

    options = config.trl.chat_template_kwargs or {}
    for key, place in (("chat_template", "tokenizer.chat_template"), ("tools", "the key tools")):
        if key in options:
            raise InputError(f"trl.chat_template_kwargs.{key} cannot be used with tools to call. Use {place}.")
    if not chat_template_utils.supports_tool_calling(tokenizer):
        raise InputError(
            "the model's chat template cannot write a tool call and its result. Choose a model that was made for "
            "tools, or set tokenizer.chat_template and tokenizer.response_template."
        )
    if not getattr(tokenizer, "response_template", None):
        try:
            chat_template_utils.add_response_schema(tokenizer)
        except ValueError:
            raise InputError(
                "tool calls cannot be read from the model's replies: its tokenizer has no response_template, and TRL "
                "does not know its chat template. Set tokenizer.response_template."
            ) from None
    if chat_template_utils.is_chat_template_prefix_preserving(tokenizer):
        return None
    try:
        template: str | None = chat_template_utils.get_training_chat_template(tokenizer)
    except ValueError:
        raise InputError(
            "the model's chat template changes earlier turns when a tool's result is added, and TRL has no "
            "replacement for it. Set tokenizer.chat_template to one that only appends."
        ) from None
    return template
