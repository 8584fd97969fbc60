"""Generators that serve a fixed model behind OpenAI's chat format, as a judge expects it."""

import asyncio
import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError

from actors.errors import RunError, summary
from actors.generation.config import EngineSpec
from actors.generation.engine import build_engine
from actors.generation.handle import end_actors, start_actor
from actors.model.tokenizer import unpickle_tokenizer
from actors.runtime.compiler import check_compiler
from actors.runtime.deadline import within
from actors.runtime.placement import Placement
from actors.types import Completion, PolicyVersion, Prompt, Request, Sampling

log = logging.getLogger("grpo")

Body = dict[str, Any]

_UNCHANGED = PolicyVersion("judge", 0, 0)
_ANSWERS = ("Yes", "No")
_RECOVERY = {"max_restarts": 20, "max_task_retries": 3}
_POLL_S = 1


@dataclass(frozen=True)
class JudgeSetup:
    """Every call carries this, because Ray keeps no large argument of a constructor for a restart."""

    spec: ray.ObjectRef  # an `EngineSpec`, whose tokenizer takes megabytes
    stop_ids: tuple[int, ...]


class JudgeGenerator:
    """The actor. A request for log-probabilities may only answer Yes or No, and gets the probabilities of both."""

    def __init__(self) -> None:
        self._starting: asyncio.Task[None] | None = None
        self._unanswered = 0
        self._waiting: list[tuple[Request, asyncio.Future[Completion]]] = []

    async def start(self, setup: JudgeSetup) -> None:
        self._starting = self._starting or asyncio.create_task(self._load(setup))
        await self._starting

    async def progress(self, setup: JudgeSetup) -> int | None:
        """A number that rises as the engine works, or None if it has no work."""
        await self.start(setup)
        return self._engine.progress if self._unanswered else None

    async def chat(self, setup: JudgeSetup, body: Body) -> Body:
        await self.start(setup)  # Ray may have restarted this actor
        ids, limit = self._encode(body["messages"]), self._config.max_model_len
        if limit and len(ids) + body["max_tokens"] > limit:
            refusal = f"{len(ids)} tokens and max_tokens do not fit in judge_generators.max_model_len ({limit})"
            return {"choices": [{"message": {"refusal": refusal}}], "usage": {"total_tokens": 0}}
        choices = self._answer_ids if body.get("logprobs") else ()
        sampling = Sampling(1, body["max_tokens"], body["temperature"], setup.stop_ids, choices=choices)
        self._unanswered += 1
        try:
            completion = await self._generate(Request(0, Prompt(ids), sampling, body.get("seed", 0)))
        finally:
            self._unanswered -= 1
        text = self._tokenizer.decode(list(completion.ids), skip_special_tokens=True)
        choice: Body = {"message": {"content": text}, "finish_reason": completion.finish_reason}
        if choices:
            sampled = completion.logprobs[0]
            other = math.log(max(-math.expm1(sampled), 1e-30))
            candidates = [
                {"token": word, "logprob": sampled if token == completion.ids[0] else other}
                for word, token in zip(_ANSWERS, choices, strict=True)
            ]
            choice["logprobs"] = {"content": [{"top_logprobs": candidates}]}
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids), "completion_tokens": len(completion.ids)}}

    async def close(self) -> None:
        self._engine.close()

    async def _load(self, setup: JudgeSetup) -> None:
        check_compiler()
        spec: EngineSpec = await setup.spec
        self._config, self._tokenizer = spec.config, unpickle_tokenizer(spec.tokenizer)
        self._answer_ids = tuple(self._tokenizer.encode(word, add_special_tokens=False)[0] for word in _ANSWERS)
        self._decoding = asyncio.Semaphore(100_000 if spec.config.engine == "vllm" else 1)  # vLLM batches by itself
        self._engine = build_engine(replace(spec, source=await asyncio.to_thread(spec.source.on_this_node)))
        await self._engine.serve_base(_UNCHANGED)

    def _encode(self, messages: list[Body]) -> tuple[int, ...]:
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special:  # in a message, a control token is only text
                broken = f"{token.content[0]} {token.content[1:]}"
                messages = [m | {"content": m["content"].replace(token.content, broken)} for m in messages]
        text = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
        return tuple(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    async def _generate(self, request: Request) -> Completion:
        """Whichever call gets the engine next decodes a chunk of all the requests that have queued meanwhile."""
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append((request, answer))
        async with self._decoding:
            while self._waiting and not answer.done():
                chunk = self._waiting[: self._config.chunk_size]
                del self._waiting[: self._config.chunk_size]
                requests = [replace(queued, id=index) for index, (queued, _) in enumerate(chunk)]
                try:
                    async for group in self._engine.generate(_UNCHANGED, requests):
                        chunk[group.id][1].set_result(group.completions[0])
                except Exception as error:
                    for _, result in chunk:
                        if not result.done():
                            result.set_exception(error)
        return await answer


class JudgeServer:
    """All the generators of one judge model. Reward workers get a copy, and call it with the body of a request."""

    def __init__(self, spec: EngineSpec, stop_ids: tuple[int, ...], placement: Placement) -> None:
        self._model, self._config = spec.source.base, spec.config
        self._setup = JudgeSetup(ray.put(spec), stop_ids)
        self._actors = [start_actor(JudgeGenerator, placement, **_RECOVERY) for _ in range(placement.count)]
        self._placed = [actor.__ray_ready__.remote() for actor in self._actors]
        self._starting = [actor.start.remote(self._setup) for actor in self._actors]
        self._load = [0] * placement.count

    async def placed(self) -> None:
        await asyncio.gather(*self._placed, return_exceptions=True)

    async def started(self) -> None:
        try:
            await asyncio.gather(*self._starting)
        except RayError as error:
            raise _JudgeLostError(f"the judge {self._model} cannot be served: {summary(_cause(error))}") from None

    async def watch(self) -> None:
        """Make Ray restart any generator that is frozen or stuck. Ray then sends its requests again."""
        await asyncio.gather(*map(self._watch, self._actors, self._placed))

    async def __call__(self, body: Body) -> Body:
        await self.started()
        index = self._load.index(min(self._load))
        self._load[index] += 1
        try:
            return await self._actors[index].chat.remote(self._setup, body)
        except RayError as error:
            raise _JudgeLostError(f"a generator of the judge {self._model} failed: {summary(_cause(error))}") from None
        finally:
            self._load[index] -= 1

    def close(self) -> None:
        end_actors(self._actors)

    async def _watch(self, actor: Any, placed: ray.ObjectRef) -> None:
        with suppress(RayError):  # requests find out by themselves that it is gone for good
            await placed
            key = "start_timeout_s"
            while True:
                try:
                    await within(_made_progress(actor, self._setup), getattr(self._config, key))
                    key = "timeout_s"
                except TimeoutError:
                    message = "A generator of the judge %s is replaced: it made no progress for judge_generators.%s."
                    log.warning(message, self._model, key)
                    ray.kill(actor, no_restart=False)
                    key = "start_timeout_s"


async def _made_progress(actor: Any, setup: JudgeSetup) -> None:
    """Polls from outside, because Ray prints an error for any call that is open when its actor is killed."""
    before = await actor.progress.remote(setup)
    await asyncio.sleep(_POLL_S)
    while before is not None and await actor.progress.remote(setup) == before:
        await asyncio.sleep(_POLL_S)


class _JudgeLostError(RunError):
    stops_the_run = True


def _cause(error: RayError) -> BaseException:
    return getattr(error, "cause", None) or error
