"""`grpo chat`: talking to a trained model, prompted as it was in training."""

import itertools
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from transformers import TextStreamer

from actors.errors import InputError
from actors.generation.completion_reader import CompletionReader
from actors.generation.decoding import is_at_stop
from actors.types import Prompt, Sampling
from pipeline.commands.chat_tools import ChatTools, chat_tools, parse_row
from pipeline.commands.trained_model import TrainedModel, load_trained
from pipeline.commands.trained_run import TrainedRun, validate_no_objects
from pipeline.config.schema import Config
from pipeline.data.messages import Messages
from pipeline.inputs.encoding import prompt_ids
from pipeline.inputs.tool_text import TemplateRefusalError, with_observation
from pipeline.text import escaped

log = logging.getLogger("grpo")

_NEW, _EXIT = "/new", "/exit"
_CUT_OFF = "(cut off at %d tokens; --max-tokens allows more)"


class _Streamer(TextStreamer):
    """Prints the answer as it comes, with control characters spelled out."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(escaped(text), end="\n" if stream_end else "", flush=True)


class Conversation:
    """The exchanges so far, and the model that answers the next question."""

    def __init__(self, trained: TrainedModel, config: Config, temperature: float, max_tokens: int | None) -> None:
        self._trained = trained
        self._config = config
        self._max_tokens = max_tokens or config.trl.max_completion_length
        self._sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        stop_ids = tuple(trained.model.generation_config.eos_token_id)
        self._stops = Sampling(1, self._max_tokens, 0.0, stop_ids, config.trl.generation_kwargs.all_stop_strings)
        self._opening = trained.preamble
        self.exchanges: list[Messages] = []  # each is a question with all that answered it

    def answer(self, question: str) -> None:
        if not question:
            return
        asked, tokenizer = {"role": "user", "content": question}, self._trained.tokenizer
        streamer = _Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        output = self._generate(self._prompt(asked), self._max_tokens, streamer)
        said = {"role": "assistant", "content": tokenizer.decode(output, skip_special_tokens=True)}
        self.exchanges.append([asked, said])

    def _generate(self, ids: Sequence[int], most: int, streamer: TextStreamer | None = None) -> list[int]:
        model, tokenizer = self._trained.model, self._trained.tokenizer
        prompt = torch.tensor([ids], device=model.device)

        def has_ended(sequences: torch.Tensor, *_: Any, **__: Any) -> bool:
            return is_at_stop(sequences[0, len(ids) :].tolist(), self._stops, tokenizer)

        output: list[int] = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=most,
            streamer=streamer,
            stopping_criteria=[has_ended],
            use_cache=True,
            **self._sampling,
        )[0, len(ids) :].tolist()
        if not is_at_stop(output, self._stops, tokenizer):
            log.info(_CUT_OFF, self._max_tokens)
        return output

    def _prompt(self, asked: dict[str, Any]) -> Sequence[int]:
        """Return the prompt's token ids, dropping the oldest turns until an answer fits in the context."""
        trained = self._trained
        while True:
            ids = self._encode([*self._opening, *itertools.chain(*self.exchanges), asked])
            if not trained.context_length or len(ids) + self._max_tokens <= trained.context_length:
                return ids
            if not self.exchanges or not trained.is_chat:
                raise InputError(
                    f"the prompt's {len(ids)} tokens and {self._max_tokens} for the answer exceed the model's context "
                    f"of {trained.context_length}. Shorten it, or lower --max-tokens."
                )
            log.info("(the context is full, so the oldest turn is forgotten)")
            del self.exchanges[0]

    def _encode(self, messages: Messages) -> Sequence[int]:
        content = messages if self._trained.is_chat else messages[-1]["content"]
        return prompt_ids(content, "the question", self._config, self._trained.tokenizer)


class ToolConversation(Conversation):
    """Each answer is an episode. Its turns are printed whole, because only the parser can tell text from a call."""

    def __init__(
        self, trained: TrainedModel, config: Config, temperature: float, max_tokens: int | None, tools: ChatTools
    ) -> None:
        super().__init__(trained, config, temperature, max_tokens)
        self._tools, self._text = tools, tools.toolset.text
        self._reader = CompletionReader(trained.tokenizer)
        self._options: dict[str, Any] = {}

    def answer(self, question: str) -> None:
        if not question and (self.exchanges or not self._tools.toolset.has_environment):
            return
        asked = {"role": "user", "content": question} if self.exchanges else self._begin(question)
        try:
            messages = self._play(self._prompt(asked))
        except TemplateRefusalError as error:
            raise InputError(f"this conversation cannot go on: {error}. Start another with {_NEW}.") from None
        messages[-1].pop("tool_calls", None)  # some templates refuse a call that has no result
        self.exchanges.append([asked, *self._text.with_results_as_text(messages)])

    def _begin(self, question: str) -> dict[str, Any]:
        """Take the next row and reset the environment. Return the first question, with the environment's text."""
        task = next(self._tools.tasks)
        self._options = (self._config.trl.chat_template_kwargs or {}) | self._tools.template_options(task)
        *self._opening, last = task.prompt or [*self._trained.preamble, {"role": "user", "content": ""}]
        asked = {"role": "user", "content": question} if question else last
        if not self._tools.toolset.has_environment:
            return asked
        observation = self._tools.reset(task, [*self._opening, asked])
        if not asked["content"] + observation:
            raise InputError(f"{task.where} has no prompt, and reset wrote none. Type a question.")
        log.info("(the environment was reset for %s)", task.where)
        if observation or not question:
            _show("task", asked["content"] + observation)
        return with_observation([asked], self._text.as_text(observation))[0]

    def _play(self, prompt: Sequence[int]) -> Messages:
        """The model's turns and the results of its calls, by the rules of training."""
        schemas, most_rounds = self._options["tools"] or (), self._config.trl.max_tool_calling_iterations
        ids, end = list(prompt), len(prompt) + self._max_tokens
        messages: Messages = []
        for rounds in itertools.count():
            turn = self._generate(ids, end - len(ids))
            message = self._reader.content(Prompt(tuple(ids), is_chat=True), turn, tools=schemas)[0]
            assert isinstance(message, dict)
            ids += turn
            messages.append(message)
            functions = [call.get("function") or call for call in message.get("tool_calls") or ()]
            _show_turn(message, functions)
            if not (functions and schemas):
                break
            if rounds == most_rounds:
                log.info("(not carried out: trl.max_tool_calling_iterations is %d)", rounds)
                break
            results = self._tools.results(functions)
            for result in results:
                _show("result", result["content"])
            added = self._text.result_ids(results, self._options, self._stops.stop_ids, end - len(ids))
            if added is None:
                log.info("(the result does not fit in %d tokens; --max-tokens allows more)", self._max_tokens)
                break
            ids += added
            messages += results
            if len(ids) == end:
                log.info(_CUT_OFF, self._max_tokens)
                break
        return messages

    def _encode(self, messages: Messages) -> Sequence[int]:
        return self._text.conversation_ids(messages, self._options)


def _show_turn(message: dict[str, Any], functions: list[dict[str, Any]]) -> None:
    if reasoning := message.get("reasoning_content") or message.get("thinking"):
        _show("reasoning", str(reasoning))
    if message["content"] or not functions:
        print(escaped(message["content"]), flush=True)
    for function in functions:
        _show("call", f"{function['name']} {json.dumps(function['arguments'], ensure_ascii=False, default=str)}")


def _show(label: str, text: str) -> None:
    """Every line gets the label, so that no result can pass for the model's answer."""
    print("\n".join(f"[{label}] {line}" for line in escaped(text).split("\n")), flush=True)


def chat(
    run: TrainedRun,
    temperature: float,
    max_tokens: int | None,
    history: bool | None,
    uses_tools: bool | None = None,
    row: str | None = None,
) -> None:
    """Answer each line of stdin. `row` holds the arguments of the environment's `reset`, as JSON."""
    config = run.config
    if row is not None and (uses_tools is False or not config.data.has_environment):
        raise InputError("--row is for an environment's reset, and this chat has no environment. Remove it.")
    columns = None if row is None else parse_row(row)
    uses_tools = config.has_episodes and (_has_consent(config) if uses_tools is None else uses_tools)
    if uses_tools:
        validate_no_objects(config, ["tools", "environment"])
    trained = load_trained(run)
    trained.model.to("cuda" if torch.cuda.is_available() else "cpu")
    if not uses_tools:
        if not trained.is_chat:
            log.info("This run trained on plain text, so each line is continued by itself, without a chat template.")
        return _talk(Conversation(trained, config, temperature, max_tokens), history)
    with chat_tools(run, trained.tokenizer, columns) as tools:
        if config.data.has_environment:
            log.info("An empty line starts a conversation with the environment's next task.")
        _talk(ToolConversation(trained, config, temperature, max_tokens, tools), history)


def _has_consent(config: Config) -> bool:
    """A run folder may be a stranger's, so nothing that it names is run unasked."""
    question = escaped(f"This run's model calls {', '.join(str(code.fn) for code in config.tool_code)}")
    if not sys.stdin.isatty():
        raise InputError(f"{question}. Add --tools to run that code with your permissions, or --no-tools to run none.")
    print(f"{question}. Run that code with your permissions? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _talk(conversation: Conversation, history: bool | None) -> None:
    """By default, only a conversation at a terminal remembers its earlier turns."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        log.info("%s forgets the conversation. %s or Ctrl-D leaves.", _NEW, _EXIT)
    for line in _lines(is_interactive):
        if line == _EXIT:
            break
        if line == _NEW or not (is_interactive if history is None else history):
            conversation.exchanges.clear()
        try:
            if line != _NEW:
                conversation.answer(line)
        except (InputError, KeyboardInterrupt) as error:
            if not is_interactive:
                raise
            log.info("%s", str(error) or "\n(interrupted)")


def _lines(is_interactive: bool) -> Iterator[str]:
    if not is_interactive:
        yield from (line.decode("utf-8-sig", errors="replace").strip() for line in sys.stdin.buffer)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing)
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "").strip()
