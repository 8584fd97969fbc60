"""What passes between generators, the reward pool and learners.

A `Request` asks a generator for a `Group` of completions. Once the group is scored, each `Completion` gets an advantage
and becomes a `Sample`. The learners train on a `Batch` of samples.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Content = str | list[dict[str, Any]]  # text, or chat messages
Metrics = dict[str, float | None]


@dataclass(frozen=True)
class PolicyVersion:
    """Names one set of weights. A restart takes a new attempt, so no cache can confuse old and new weights."""

    run: str
    attempt: int
    version: int  # the number of batches trained on

    def __str__(self) -> str:
        return f"{self.run}-a{self.attempt}-v{self.version}"


@dataclass(frozen=True)
class Prompt:
    """What the model continues."""

    ids: tuple[int, ...]
    is_chat: bool = False  # its completions are read as messages, not as text


@dataclass(frozen=True)
class Sampling:
    """How to decode. There is no top-p or top-k, because the learner must be able to reproduce the distribution."""

    count: int  # completions per prompt
    max_tokens: int
    temperature: float  # 0 is greedy
    stop_ids: tuple[int, ...]
    choices: tuple[int, ...] = ()  # if given, the only tokens that can be sampled; never in training


@dataclass(frozen=True)
class Request:
    """Asks for one group. Requests that are sent together may differ in every field."""

    id: int  # in a run, the prompt's position in the stream of prompts
    prompt: Prompt
    sampling: Sampling
    seed: int
    oldest_version: int = 0  # older weights must not serve it
    takes_updates: bool = False  # newer weights may take over, even in the middle of a completion


@dataclass(frozen=True)
class Completion:
    """Sampled tokens, which end with the stop token if there was one."""

    prompt: Prompt
    ids: Sequence[int]
    logprobs: Sequence[float]  # the sampler's, at its temperature
    loss_mask: Sequence[int]  # true for the tokens to train on
    finish_reason: Literal["stop", "length"]
    first_version: int = 0  # of the weights that sampled its first token
    last_version: int = 0  # and of those that sampled its last

    @classmethod
    def sampled(cls, request: Request, ids: list[int], logprobs: list[float], version: int) -> "Completion":
        """A completion that one version sampled from start to end."""
        reason: Literal["stop", "length"] = "stop" if ids[-1] in request.sampling.stop_ids else "length"
        return cls(request.prompt, tuple(ids), tuple(logprobs), (True,) * len(ids), reason, version, version)

    def packed(self) -> "Completion":
        """The form for travel between processes. Arrays take a ninth of the memory of tuples, and pickle at once."""
        ids, logprobs = array("i", self.ids), array("f", self.logprobs)
        return replace(self, ids=ids, logprobs=logprobs, loss_mask=bytearray(self.loss_mask))

    def unpacked(self) -> "Completion":
        """The form that engines and learners compute with."""
        loss_mask = tuple(map(bool, self.loss_mask))
        return replace(self, ids=tuple(self.ids), logprobs=tuple(self.logprobs), loss_mask=loss_mask)


@dataclass(frozen=True)
class Group:
    """The completions of one request: the unit of work. An engine gives the tokens, and its generator adds the rest."""

    id: int  # the request's
    completions: tuple[Completion, ...]
    contents: tuple[Content, ...] = ()  # each completion as reward functions read it
    prompt_text: str = ""  # the prompt's ids, decoded
    warnings: tuple[str, ...] = ()  # about the decoding, for the user
    busy_s: float = field(default=0.0, compare=False)  # how long its generator has worked since its previous group


@dataclass(frozen=True)
class Sample:
    """One row for the learner."""

    completion: Completion
    advantage: float

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        return self.completion.prompt.ids

    @property
    def loss_tokens(self) -> int:
        return self.completion.loss_mask.count(True)


@dataclass(frozen=True)
class Batch:
    """Samples to train on."""

    samples: tuple[Sample, ...]
    rows: int  # the denominator of losses that are a mean over completions
    tokens: int  # the denominator of losses that are a mean over tokens
    steps: int  # how many optimiser updates to make from it
    measure_kl: bool = False  # also report `sampled_kl`, if there is a reference model

    @classmethod
    def of(cls, samples: Sequence[Sample], steps: int = 1, measure_kl: bool = False) -> "Batch":
        return cls(tuple(samples), len(samples), sum(sample.loss_tokens for sample in samples), steps, measure_kl)
