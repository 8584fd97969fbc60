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
# Only an episode with tools ends in the last three ways: a result did not fit in the completion, the model called a
# tool after the last round that is allowed, or the episode could not be played to its end.
FinishReason = Literal["stop", "length", "tool_budget", "tool_limit", "failed"]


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
    """How to decode. A field that is named as in transformers or vLLM means what it means there."""

    count: int  # completions per prompt
    max_tokens: int
    temperature: float  # 0 is greedy
    stop_ids: tuple[int, ...]
    stop_strings: tuple[str, ...] = ()
    min_tokens: int = 0
    choices: tuple[int, ...] = ()  # if given, the only tokens that can be sampled
    biases: tuple[tuple[tuple[int, ...], float], ...] = ()  # on a sequence's last token after the others; -inf bans it
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    most_candidates: int = 0  # if above 0, each token comes with up to this many of its likeliest `Candidates`

    # vLLM has none of these.
    no_repeat_ngram_size: int = 0
    begin_suppress_tokens: tuple[int, ...] = ()
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0


@dataclass(frozen=True)
class Request:
    """Asks for one group. Requests that are sent together may differ in every field."""

    id: int  # in a run, the prompt's position in the stream of prompts
    prompt: Prompt
    sampling: Sampling
    seed: int
    oldest_version: int = 0  # older weights must not serve it
    takes_updates: bool = False  # newer weights may take over, even in the middle of a completion
    tools: Sequence[dict[str, Any]] = ()  # their JSON schemas, which give the arguments of parsed calls their types


@dataclass(frozen=True)
class Candidates:
    """For each token of a completion, the tokens that top-k and the like left to sample from, itself included."""

    ids: "array[int]" = field(default_factory=lambda: array("i"))  # one set after the other
    counts: "array[int]" = field(default_factory=lambda: array("i"))  # the size of each set

    def append(self, ids: list[int]) -> None:
        self.ids.fromlist(ids)
        self.counts.append(len(ids))


@dataclass(frozen=True)
class ToolUse:
    """How often an episode called a tool, and how many of those calls gave an error."""

    calls: int = 0
    errors: int = 0


@dataclass(frozen=True)
class Completion:
    """Sampled tokens, which end with the stop token or the stop string if there was one.

    An episode's completion holds all its turns, with the tokens of the tools' results between them.
    """

    prompt: Prompt
    ids: Sequence[int]
    logprobs: Sequence[float]  # the sampler's, at its temperature and among the candidates
    loss_mask: Sequence[int]  # true for the tokens to train on
    finish_reason: FinishReason
    first_version: int = 0  # of the weights that sampled its first token
    last_version: int = 0  # and of those that sampled its last
    candidates: Candidates | None = None  # None stands for the whole vocabulary
    tool_use: ToolUse | None = None  # None in a run without tools or an environment

    @property
    def loss_tokens(self) -> int:
        """The tokens to train on. Unless the completion has been masked, these are all that the model wrote."""
        return self.loss_mask.count(True)

    def packed(self) -> "Completion":
        """The form for travel between processes. Arrays take a ninth of the memory of tuples, and pickle at once."""
        ids, logprobs = array("i", self.ids), array("f", self.logprobs)
        return replace(self, ids=ids, logprobs=logprobs, loss_mask=bytearray(self.loss_mask))

    def unpacked(self) -> "Completion":
        """The form that engines and learners compute with."""
        loss_mask = tuple(map(bool, self.loss_mask))
        return replace(self, ids=tuple(self.ids), logprobs=tuple(self.logprobs), loss_mask=loss_mask)


@dataclass(frozen=True)
class PartialCompletion:
    """What an engine has sampled of a completion so far."""

    prompt: Prompt
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    candidates: Candidates = field(default_factory=Candidates)

    def ended(self, has_stopped: bool, first_version: int, last_version: int) -> Completion:
        tokens = tuple(self.ids), tuple(self.logprobs), (True,) * len(self.ids)
        reason: FinishReason = "stop" if has_stopped else "length"
        candidates = self.candidates if self.candidates.counts else None
        return Completion(self.prompt, *tokens, reason, first_version, last_version, candidates)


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
        return self.completion.loss_tokens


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
