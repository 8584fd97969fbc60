"""One episode: the model takes a turn, its tools answer, and so on, until it calls none."""

import asyncio
import itertools
import random
from collections.abc import Awaitable
from dataclasses import dataclass, field, replace
from typing import Any

from actors.environments.calls import Call, Environments, EpisodeLostError, Lease, Outcome
from actors.runtime.repeated_warnings import warn_of_occurrence
from actors.runtime.stopwatch import Stopwatch
from actors.scoring.calls import EpisodeEnd, Failure
from actors.types import Completion, FinishReason, Prompt, Request
from pipeline.data.messages import Messages
from pipeline.inputs.encoding import row_options
from pipeline.inputs.prompts import PromptRow
from pipeline.inputs.tool_text import TemplateRefusalError, result_messages, with_observation
from pipeline.inputs.toolset import Toolset
from pipeline.rollout.transcript import Transcript
from pipeline.rollout.turns import Turns

_TRIES = 2


@dataclass
class EpisodeContext:
    """What all episodes of a run share."""

    toolset: Toolset
    environments: Environments
    template_options: dict[str, Any]
    longest_prompt: int
    most_rounds: int | None  # of tool calls
    answered: int = 0  # calls of tools and of `get_reward` that have returned, which tell a faulty call from an outage
    notices: int = 0

    def warn(self, message: str) -> None:
        self.notices += 1
        warn_of_occurrence(self.notices, message)


@dataclass
class Episode:
    """`request` asks for its first turn. An episode that is lost with its worker, or to a deadline, starts again."""

    context: EpisodeContext
    row: PromptRow
    request: Request
    turns: Turns
    clock: Stopwatch
    busy_s: float = 0.0  # of the generators
    warnings: set[str] = field(default_factory=set)
    prompt_text: str = ""

    def __post_init__(self) -> None:
        toolset, row = self.context.toolset, self.row
        self._name = toolset.environment_of(row.columns, row.where)
        self._options = self.context.template_options | row_options(row.columns, row.where, has_filled_keys=True)
        self._options |= toolset.template_options(row.columns, row.where)
        self._lease: Lease | None = None
        self._losses: list[EpisodeLostError] = []  # those that count against it
        self._earlier_and_own_answers = self.context.answered
        self._sampled: dict[int, tuple[Completion, dict[str, Any]]] = {}  # by the hash of what they continue
        self.transcript = self._blank_transcript()
        self.end: EpisodeEnd | None = None

    async def play(self, pings: bool = False) -> bool:
        """Returns once it has ended and its instance is alive, or it has failed. True means that it had to be played.

        Call it again before scoring. With `pings`, the worker is asked whether the instance is still there.
        """
        had_ended = self.end
        while not (self.end and self.end.failure):
            try:
                self.end = self.end or await self._play_once()
                if self._lease:
                    await self._lease.check(pings)
                break
            except EpisodeLostError as error:
                self.release(reusable=False)
                self.end = self._after_loss(error)
            except TemplateRefusalError as error:
                self.end = self._failed(str(error))
        self.turns.leave(self.request.id)
        return self.end is not had_ended

    def for_rewards(self) -> EpisodeEnd:
        """A failure is the model's if its own calls were lost both times, while other episodes got their answers."""
        assert self.end
        own = [loss for loss in self._losses if loss.call and loss.call.kind in ("tool", "get_reward")]
        if self.end.failure and len(own) == _TRIES and self.context.answered > self._earlier_and_own_answers:
            return EpisodeEnd(failure=replace(self.end.failure, by_text=True))
        return self.end

    def release(self, reusable: bool = True) -> None:
        """An instance whose episode was cut short may still be running a call, so it is not used again."""
        lease, self._lease = self._lease, None
        if lease:
            lease.release(reusable and self.end is not None)

    async def _play_once(self) -> EpisodeEnd:
        self._seeds = random.Random(f"{self.request.seed} {len(self._losses)}")
        self.transcript = self._blank_transcript()
        self._lease = lease = await self.context.environments.lease(self._name, alone=bool(self._losses))
        if self.context.toolset.has_environment and (problem := await self._reset()):
            return self._failed(problem)
        await self._take_turns()
        self.turns.leave(self.request.id)
        rewards = await self._get_reward() if self._name in self.context.toolset.rewarding else {}
        return EpisodeEnd(lease.environment, rewards)

    async def _reset(self) -> str | None:
        """Add the environment's text to the prompt. Returns why the prompt cannot be used, if so."""
        toolset, messages = self.context.toolset, self.transcript.prompt_messages
        call = Call("reset", arguments=toolset.reset_arguments(messages, self.row.columns))
        outcome = await self._call(call)
        if outcome.error is not None:
            raise EpisodeLostError(outcome.cause, call)
        if outcome.value:
            ids = toolset.text.prompt_ids(messages, outcome.value, self._options, self.context.longest_prompt)
            self.transcript.prompt_messages = with_observation(messages, outcome.value)
            if ids is None:
                limit = self.context.longest_prompt
                return f"with the text from reset, its prompt has over {limit} tokens. See data.max_prompt_tokens"
            self.transcript.prompt = Prompt(tuple(ids), is_chat=True)
        elif not any(message["content"] for message in messages):
            return "its prompt is empty. Have reset return the task as text, or set data.prompt_column"
        return None

    async def _take_turns(self) -> None:
        transcript, sampling, text = self.transcript, self.request.sampling, self.context.toolset.text
        for rounds in itertools.count():
            turn, message = await self._sample(rounds)
            transcript.add_turn(turn, message)
            if not (message.get("tool_calls") and self.request.tools):
                return
            if rounds == self.context.most_rounds:
                return self._end_unless_cut_off("tool_limit")
            results = await self._call_tools(message["tool_calls"])
            room = sampling.max_tokens - len(transcript.ids)
            ids = text.result_ids(results, self._options, sampling.stop_ids, room)
            if ids is None:
                return self._end_unless_cut_off("tool_budget")
            transcript.add_results(ids, results)
            if len(ids) == room:
                transcript.finish_reason = "length"
                return

    async def _sample(self, number: int) -> tuple[Completion, dict[str, Any]]:
        """An episode that starts again repeats its turns for as long as the tools say the same."""
        prompt, first = self.transcript.context(), self.request
        if (key := hash(prompt.ids)) not in self._sampled:
            sampling = replace(first.sampling, max_tokens=first.sampling.max_tokens - len(self.transcript.ids))
            seed = random.Random(f"{first.seed} turn {number}").getrandbits(62) if number else first.seed
            group = await self.turns.sample(first.id, replace(first, prompt=prompt, sampling=sampling, seed=seed))
            turn, message = group.completions[0], group.contents[0][0]
            assert isinstance(message, dict)
            self._sampled[key] = (replace(turn, prompt=first.prompt), message)  # a long context is not kept twice
            self.busy_s += group.busy_s
            self.warnings.update(group.warnings)
            self.prompt_text = self.prompt_text if number else group.prompt_text
        return self._sampled[key]

    async def _call_tools(self, tool_calls: list[dict[str, Any]]) -> Messages:
        """As in TRL, plain tools run in order and async ones side by side."""
        names, begun = [], []
        with self.clock.timing("tools"):
            for tool_call in tool_calls:
                if tool_call.get("type") == "function" and "function" in tool_call:
                    names.append(tool_call["function"]["name"])
                    begun.append(await self._start(Call("tool", names[-1], tool_call["function"]["arguments"])))
                else:
                    names.append(tool_call.get("name", "unknown"))
                    begun.append(_done(Outcome(error=f"Unsupported tool call type: {tool_call.get('type')}")))
            outcomes = await asyncio.gather(*begun)
        results = result_messages(names, outcomes)
        self._count_answers(len(outcomes))
        self.transcript.calls += len(outcomes)
        self.transcript.errors += sum(outcome.error is not None for outcome in outcomes)
        return results

    async def _get_reward(self) -> dict[str, float | str | None]:
        """An error is tried again, since one that repeats will be blamed on the episode."""
        for _ in range(_TRIES):
            outcome = await self._call(Call("get_reward"))
            if outcome.error is None:
                self._count_answers(1)
                return dict(outcome.value)
        return {self.context.toolset.rewarding[self._name]: outcome.cause}

    async def _call(self, call: Call) -> Outcome:
        with self.clock.timing("tools"):
            outcome = await (await self._start(call))
        outcome.raise_if_it_stops_the_run(f"the environment's {call.kind}")
        return outcome

    async def _start(self, call: Call) -> Awaitable[Outcome]:
        assert self._lease
        seed = 1 + self._seeds.getrandbits(62)
        return await self._lease.start(replace(call, seed=seed, is_training=self.request.takes_updates))

    def _count_answers(self, count: int) -> None:
        self.context.answered += count
        self._earlier_and_own_answers += count

    def _end_unless_cut_off(self, reason: FinishReason) -> None:
        if self.transcript.finish_reason != "length":
            self.transcript.finish_reason = reason

    def _after_loss(self, error: EpisodeLostError) -> EpisodeEnd | None:
        """None means another try."""
        if error.is_bystander:
            return None
        self._losses.append(error)
        place = error.call and (f"the tool {error.call.name!r:.60}" if error.call.kind == "tool" else error.call.kind)
        cause = f"in {place}, {error}" if place else str(error)
        if len(self._losses) < _TRIES:
            self.context.warn(f"An episode for {self.row.where} starts again: {cause}")
            return None
        return self._failed(cause)

    def _failed(self, cause: str) -> EpisodeEnd:
        self.context.warn(f"An episode for {self.row.where} has failed: {cause}")
        self.transcript.finish_reason = "failed"
        return EpisodeEnd(failure=Failure(f"its episode failed: {cause}"))

    def _blank_transcript(self) -> Transcript:
        assert not isinstance(self.row.content, str)
        version = self.request.oldest_version
        return Transcript(self.row.content, self.request.prompt, version, version)


def _done(outcome: Outcome) -> Awaitable[Outcome]:
    future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
    future.set_result(outcome)
    return future
