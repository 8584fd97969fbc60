"""Scoring given completions through the same pool that a run uses, without loading the policy's weights."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from actors.errors import InputError, RunError
from actors.generation.completion_reader import CompletionReader
from actors.scoring.built_ins import for_this_run
from actors.scoring.calls import REASON, EpisodeEnd, Failure, RewardRequest, RewardResult, Row, Score
from actors.scoring.checks import check_rewards
from actors.scoring.config import RewardConfig, trained_on, worst_score
from actors.scoring.loading import without_partials
from actors.scoring.reward import Reward
from actors.scoring.states import RewardStateChain
from pipeline.cluster.actors import Actors
from pipeline.cluster.connect import ray_cluster
from pipeline.cluster.gathering import Gathering
from pipeline.cluster.hardware import Hardware
from pipeline.cluster.plan import plan_scoring
from pipeline.cluster.shipping import RewardPoolSpec, pack, sent_from_here
from pipeline.config.schema import Config
from pipeline.data.table import Rows
from pipeline.driver.event_loop import run_to_end
from pipeline.inputs.encoding import prompt_ids, row_options
from pipeline.inputs.judges import inspect_judges
from pipeline.inputs.model_source import find_source, load_tokenizer, set_templates
from pipeline.inputs.prompts import PromptRow, is_text, prompt_content, reward_columns
from pipeline.inputs.tool_text import TemplateRefusalError
from pipeline.report import cost
from pipeline.rollout.advantages import totals

if TYPE_CHECKING:  # It imports TRL and torch, which most rewards can be tried without.
    from pipeline.inputs.toolset import Toolset

log = logging.getLogger("grpo")

_ACCOUNT = "score/"  # so that trying a judge does not use up the run's budget
_GROUPS_AHEAD = 4096  # how many groups may be in the pool at once
_NEED_THE_TOKENIZER = {"completion_ids", "prompt_texts"}
_NEED_AN_EPISODE = {"environments", "environment_rewards"}


class NeedsEpisodesError(InputError):
    """Every reward that counts reads the environment, which a given completion does not have."""


@dataclass(frozen=True)
class CompletionRow:
    """A completion to score, and the data row that it answers."""

    where: str
    row: dict[str, Any]
    completion: Any  # text, or messages
    finish_reason: str | None = None


@dataclass(frozen=True)
class RowScores:
    reward: float | None  # the weighted total
    rewards: dict[str, float | None]
    reasons: dict[str, str] = field(default_factory=dict)  # of the rewards that gave one


class OfflineScorer:
    """Scores completions for `grpo score` and the audit. Creating it checks the rewards against the rows."""

    def __init__(self, config: Config, rows: Rows) -> None:
        self._config = config
        self.has_tools = config.has_episodes
        self.rewards = for_this_run(config.rewards, config.output_dir, config.model, _ACCOUNT)
        columns = [{where: reward_columns(row) for where, row in rows.items()}]
        needs_it_to_load = any(reward.args.get("tokenizer") == config.model for reward in self.rewards)
        self._tokenizer = self._load_tokenizer(required=True) if needs_it_to_load else None
        if self._tokenizer is not None:
            self.rewards = for_this_run(config.rewards, config.output_dir, self._tokenizer.name_or_path, _ACCOUNT)
        if config.environment is not None:
            self.rewards = _without_environment(self.rewards, config.search_path)
        loaded = check_rewards(self.rewards, config.search_path, columns)
        if self._tokenizer is None and any(each.may_read(_NEED_THE_TOKENIZER) for each in loaded):
            self._tokenizer = self._load_tokenizer(any(each.requires("completion_ids") for each in loaded))
        self._shows_prompts = any("prompt_texts" in each.parameters for each in loaded)
        self._toolset = self._load_tools() if self.has_tools and self._tokenizer is not None else None
        self._reader = None if self._tokenizer is None else CompletionReader(self._tokenizer)
        self._judges = inspect_judges(self.rewards)

    def score(self, groups: Iterable[Sequence[CompletionRow]], take: Callable[[RowScores], None]) -> None:
        """Pass each completion's scores to `take`, in order. If one reward becomes unavailable, the others go on."""
        calls = [self._call(group) for group in groups]
        packed = pack(self._config.model_copy(update={"tools": [], "environment": None}), self.rewards)
        with ray_cluster(gpus=None if self._judges else 0) as hardware, sent_from_here(packed) as reward_spec:
            run_to_end(self._score(calls, take, reward_spec, hardware))

    async def _score(
        self, calls: list[RewardRequest], take: Callable[[RowScores], None], spec: RewardPoolSpec, hardware: Hardware
    ) -> None:
        workers, served = plan_scoring(self._config, self._judges, hardware)
        counts: list[tuple[str, str, float]] = []
        stops: dict[str | None, str] = {}
        # A skipped row may get the lowest score of all rows, which is only known at the end.
        waits_for_all = any(r.only_if and r.weight >= 0 and (r.clip or [None])[0] is None for r in self.rewards)
        held: list[list[RewardResult]] = []
        gathering = Gathering(self._config.coordinator.resources_timeout_s)
        with closing(Actors(hardware, gathering)) as actors, ExitStack() as stack:
            pool = await actors.start_reward_pool(spec, workers, served)
            await actors.started()
            state_chain = RewardStateChain(self.rewards, {})
            ahead: deque[asyncio.Task[list[RewardResult]]] = deque()
            stack.callback(lambda: [task.cancel() for task in ahead])
            for index in range(len(calls)):
                for call in calls[index + len(ahead) : index + _GROUPS_AHEAD]:
                    ahead.append(asyncio.create_task(pool.score(call, state_chain.next(), ranked=False)))
                results = await ahead.popleft()
                for reward, result in zip(self.rewards, results, strict=True):
                    counts += [(str(reward.name), kind, value) for kind, value in result.counts]
                    for score in result.scores:
                        if isinstance(score, Failure) and score.stops_the_run:
                            stops[reward.name] = score.cause
                held.append(results)
                if not waits_for_all or index == len(calls) - 1:
                    for scores in self._by_completion(held):
                        take(scores)
                    held.clear()
        cost.log_costs(cost.summed(counts))
        if stops:
            raise RunError(" ".join(f"reward {name!r} left rows unscored: {cause}." for name, cause in stops.items()))

    def _by_completion(self, groups: list[list[RewardResult]]) -> Iterator[RowScores]:
        counted = trained_on(self.rewards)
        summed = [reward for reward in self.rewards if reward.weight and not reward.eval_only]
        weights = np.array([reward.weight for reward in summed])
        columns = map(_in_one_column, self.rewards, zip(*groups, strict=True))
        extras = (each for results in groups for each in zip(*(result.extras for result in results), strict=True))
        for cells, logged in zip(zip(*columns, strict=True), extras, strict=True):
            named = {str(reward.name): cell for reward, cell in zip(self.rewards, cells, strict=True)}
            values = {name: None if isinstance(cell, Failure) else cell for name, cell in named.items()}
            failed = np.array(any(isinstance(named[str(name)], Failure) for name in counted))
            total = float(totals(np.array([values[str(r.name)] for r in summed], dtype=float), failed, weights))
            reasons = {name: extra.get(REASON.format(name), "") for name, extra in zip(named, logged, strict=True)}
            given = {name: reason for name, reason in reasons.items() if reason}
            yield RowScores(total if np.isfinite(total) else None, values, given)

    def _call(self, group: Sequence[CompletionRow]) -> RewardRequest:
        options = self._template_options(group[0])
        prompt, tokenizer = self._prompt(group[0], options), self._tokenizer
        completions, all_ids = [], []
        for entry in group:
            is_plain = isinstance(entry.completion, str)
            text = entry.completion if is_plain else _text(entry.completion)
            encodable = text.encode(errors="replace").decode()
            ids = [] if tokenizer is None else tokenizer.encode(encodable, add_special_tokens=False, verbose=False)
            completions.append(self._content(prompt, ids, text, options) if is_plain else entry.completion)
            all_ids.append(ids if is_plain else self._transcript_ids(prompt, entry, options) or ids)
        return RewardRequest(
            prompt.where,
            prompt.content,
            prompt.columns,
            completions,
            None if tokenizer is None else all_ids,
            prompt_text=tokenizer.decode(list(prompt.ids)) if tokenizer is not None and prompt.ids else None,
            finish_reasons=[entry.finish_reason for entry in group],
            rows=[Row(entry.where, reward_columns(entry.row)) for entry in group],
            episodes=list(map(_episode_end, group)) if self.has_tools else (),
        )

    def _transcript_ids(self, prompt: PromptRow, entry: CompletionRow, options: dict[str, Any]) -> list[int]:
        """As in training, these include the calls and the results. Without tools there are none."""
        if not self._toolset or isinstance(prompt.content, str):
            return []
        options = (self._config.trl.chat_template_kwargs or {}) | options
        try:
            return self._toolset.text.written_ids(prompt.content, entry.completion, options)[1]
        except TemplateRefusalError as error:
            raise InputError(f"{entry.where}: {error}. Give the completion as assistant and tool messages.") from None

    def _content(self, prompt: PromptRow, ids: list[int], text: str, options: dict[str, Any]) -> Any:
        if self._reader:
            return self._reader.content(prompt.prompt, ids, text, options.get("tools") or () if self._toolset else ())
        return [{"role": "assistant", "content": text}] if prompt.is_chat else text

    def _template_options(self, entry: CompletionRow) -> dict[str, Any]:
        """A row has to name its environment only if a reward reads the prompt with that environment's tools."""
        data = self._config.data
        is_chat = data.makes_text_a_chat or not is_text(entry.row.get(data.prompt_column) or "", data)
        options = row_options(entry.row, entry.where) if is_chat else {}
        with nullcontext() if self._shows_prompts else suppress(InputError):
            options |= self._toolset.template_options(entry.row, entry.where) if self._toolset else {}
        return options

    def _prompt(self, entry: CompletionRow, options: dict[str, Any]) -> PromptRow:
        """The row's prompt, or an empty one that still gives the completion the form that it would have in a run."""
        config, tokenizer = self._config, self._tokenizer
        value = entry.row.get(config.data.prompt_column)
        if value in (None, "") and self._toolset:  # as in training, where `reset` then writes the task
            value = [{"role": "user", "content": ""}]
        if value in (None, ""):
            is_chat = config.data.makes_text_a_chat
            return PromptRow(entry.where, [{"role": "user", "content": ""}] if is_chat else "", (), {})
        content = prompt_content(value, entry.where, config.data)
        can_encode = tokenizer is not None and (tokenizer.chat_template or isinstance(content, str))
        ids = prompt_ids(content, entry.where, config, tokenizer, options) if can_encode else ()
        return PromptRow(entry.where, content, ids, {})

    def _load_tokenizer(self, required: bool) -> Any:
        try:
            tokenizer = load_tokenizer(find_source(self._config))
        except InputError as error:
            if required:
                raise InputError(f"model: a reward needs its tokenizer: {error}") from None
            log.warning("The rewards get no completion_ids, because the model's tokenizer is out of reach: %s", error)
            return None
        set_templates(tokenizer, self._config.tokenizer)
        return tokenizer

    def _load_tools(self) -> "Toolset | None":
        """Only their schemas are needed, so rewards can be tried on a machine where the tools do not load."""
        from pipeline.inputs.toolset import inspect_tools

        try:
            return inspect_tools(self._config, self._tokenizer)
        except InputError as error:
            log.warning("prompt_texts and completion_ids leave out the tools, their calls and results: %s", error)
            return None


def _without_environment(rewards: list[RewardConfig], search_path: list[str]) -> list[RewardConfig]:
    """Leave out the rewards that read an episode's environment, and those whose `only_if` is one of them."""
    loaded = check_rewards(rewards, search_path, [])
    left_out = {reward.name for reward, each in zip(rewards, loaded, strict=True) if _reads_environment(each)}
    while more := {reward.name for reward in rewards if reward.only_if in left_out} - left_out:
        left_out |= more
    kept = [reward for reward in rewards if reward.name not in left_out]
    names = ", ".join(str(reward.name) for reward in rewards if reward.name in left_out)
    if left_out and not trained_on(kept):
        raise NeedsEpisodesError(
            f"nothing can be scored here: the rewards ({names}) need an episode in the environment. To see their "
            "scores, train for a step, and read completions/ in the run folder."
        )
    if left_out:
        log.warning("These rewards need an episode in the environment, so the scores and totals lack them: %s.", names)
    return kept


def _reads_environment(reward: Reward) -> bool:
    """TRL's examples also look it up by name, as in `kwargs["environments"]`."""
    function = inspect.unwrap(without_partials(reward.function))
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    is_looked_up = reward.may_read({"environments"}) and "environments" in getattr(code, "co_consts", ())
    return is_looked_up or bool(_NEED_AN_EPISODE & reward.parameters.keys())


def _episode_end(entry: CompletionRow) -> EpisodeEnd:
    return EpisodeEnd(failure=Failure("its episode failed") if entry.finish_reason == "failed" else None)


def _text(messages: list[dict[str, Any]]) -> str:
    return "".join(message["content"] for message in messages if message["role"] == "assistant")


def _in_one_column(reward: RewardConfig, results: Sequence[RewardResult]) -> list[Score]:
    """One reward's scores for all groups. A row that `only_if` skipped is no better than any scored row."""
    worst = worst_score(reward, [score for result in results for score in result.scores if isinstance(score, float)])
    return [
        worst if number in result.skipped and score is not None else score
        for result in results
        for number, score in enumerate(result.scores)
    ]
