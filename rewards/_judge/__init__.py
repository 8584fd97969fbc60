"""A reward from a language model's verdict on a rubric.

options       defines and validates the options
endpoint      defines the options of one endpoint, and reads its API key
rubric        builds the judge's prompt
verdicts      builds the request, and reads the verdict in the reply
ranking_reply reads a ranking in the reply
trl_call      finds the size of a group, if TRL's own trainer calls
voter         asks one judge for one sample of its scores or its ranking
ranking       orders a group, and splits it if the judge does not take it whole
session       gets each verdict from the cache or from the judge
limiter       sends and retries the requests to one endpoint, and finds out whether it is down
capabilities  learns which fields the endpoint accepts, and how many tokens it needs to think
pace          learns the rate that it accepts
concurrency   learns how many requests it can take at once
budget        charges each request to the budget, and counts its cost
client        sends one request over HTTP
reply         reads a chat completion, in whichever form its server gives it
call, errors  are what passes between those parts
store         keeps verdicts and spending in SQLite
"""

import importlib
import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._failure import Failed, Unavailable
from .._text import Completion
from .._traits import Traits
from .client import Send
from .endpoint import Endpoint, read_text
from .options import JudgeOptions
from .ranking import Outcomes, all_finished, percentile_rank
from .reply import NoVerdictError
from .rubric import Rubric, Task, response_of
from .session import files
from .store import Memory, check_file
from .trl_call import group_size
from .verdicts import Explained
from .voter import Voter

Log = Callable[[str, float], None]


@Traits(
    is_judge=True,
    costly=True,
    files=("rubric_file",),
    paths=("api_key_file", "cache", "folder"),
    model="model",
    model_url="base_url",
    nested="judges",
    templates=("rubric", "rubric_file"),
    cache="cache",
    switches=("cache", "structured"),
    from_run=("folder", "name", "timeout_s"),
    may_change_on_resume=(
        *("base_url", "api_key_env", "api_key_file", "max_in_flight", "requests_per_minute", "structured"),
        *("max_tokens", "retries", "outage_wait_s", "budget_calls", "budget_tokens", "cache", "folder"),
        *("input_price", "output_price"),
    ),
    not_swept=("api_key_env", "name", "budget_calls", "budget_tokens", "max_in_flight", "requests_per_minute"),
    outage_wait="outage_wait_s",
    for_evaluation=lambda args: args | {"verdict": "score"} if args.get("verdict") == "rank" else args,
)
class judge:
    """An async reward from 0 to 1: the mean verdict of each judge and sample. docs/judges.md lists the options.

    A score has the judge's `reason` as an attribute. A completion without every verdict is NaN. A spent budget, a wrong
    API key or a long outage raises RuntimeError.
    """

    def __init__(self, **options: Any) -> None:
        self.given = options
        self._options = parsed = JudgeOptions.read(options)
        rubric = read_text(parsed.rubric_file, "rubric_file") if parsed.rubric_file else str(parsed.rubric)
        self._rubric = Rubric(rubric)
        self.endpoints = parsed.endpoints()
        self.calls_per_completion = parsed.samples * len(self.endpoints)
        self.budget_calls = parsed.budget_calls
        self._servers: Mapping[str, Send] = {}
        self._memory = Memory()
        self.__name__ = parsed.name

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_complete = "_memory" in state  # A judge in a reward state of release 0.1.0 is not.
        vars(self).update(state if is_complete else vars(judge(**state["given"])))

    async def __call__(
        self,
        completions: Sequence[Completion],
        prompts: Sequence[Any] | None = None,
        log_metric: Log | None = None,
        log_count: Log | None = None,
        **columns: Any,
    ) -> list[float | None]:
        self._validate_call(list(columns))
        counts = self._zero_counts()
        size = group_size(log_metric) if self._options.verdict == "rank" else 1
        groups = self._groups(prompts or [""] * len(completions), columns, size)
        judging = (self._judge(task, [response_of(completions[i]) for i in group], counts) for task, group in groups)
        try:
            judged = await all_finished(judging)
        finally:
            for name, count in counts.items():
                if log_count:
                    log_count(name, count)
                elif log_metric:
                    log_metric(f"judges/{self.__name__}/{name}", count)
        scores: dict[int, float] = {}
        for (_, group), own in zip(groups, judged, strict=True):
            scores.update(zip(group, own, strict=True))
        return [scores.get(index) for index in range(len(completions))]

    def check(self, columns: Sequence[str]) -> None:
        self._validate_columns(columns)
        for endpoint in self.endpoints:
            endpoint.read_api_key()
        for path in filter(None, files(self._options)):
            check_file(path)

    def check_row(self, row: Mapping[str, Any]) -> str | None:
        empty = [name for name in self._rubric.columns if _is_empty(row[name])]
        return f"the column {empty[0]!r}, which the rubric quotes, is empty" if empty else None

    def serve_with(self, servers: Mapping[str, Send]) -> None:
        """Accept from the reward pool a function that sends requests to each model that has no URL."""
        self._servers = servers

    def warm_up(self) -> None:
        if any(endpoint.base_url for endpoint in self.endpoints):
            importlib.import_module("openai")

    def _zero_counts(self) -> Counter[str]:
        """Every call logs the same kinds, so that a batch from the cache has a cost of 0 and not a gap."""
        kinds = ["calls", "input_tokens", "output_tokens", "tokens", "rejections", "cache_hits", "failures"]
        if self._options.verdict == "rank":
            kinds.append("splits")
        if any(endpoint.input_price is not None for endpoint in self.endpoints):
            kinds.append("cost")
        return Counter(dict.fromkeys(kinds, 0))

    def _groups(
        self, prompts: Sequence[Any], columns: Mapping[str, Any], size: int | None
    ) -> list[tuple[Task, list[int]]]:
        """Find the completions that are judged together: up to `size` that share their prompt and quoted columns."""
        groups: list[tuple[Task, list[int]]] = []
        latest: dict[tuple[str, ...], list[int]] = {}
        for index, prompt in enumerate(prompts):
            row = {name: columns[name][index] for name in self._rubric.columns}
            if self.check_row(row):
                continue
            task = Task(self._rubric, prompt, row)
            key = tuple(task.values.values())
            if key not in latest or len(latest[key]) == size:
                latest[key] = []
                groups.append((task, latest[key]))
            latest[key].append(index)
        return groups

    async def _judge(self, task: Task, texts: list[str], counts: Counter[str]) -> list[float]:
        options = self._options
        voters = [
            Voter(task, options, endpoint, sample, self._server(endpoint), self._memory, counts)
            for endpoint in self.endpoints
            for sample in range(options.samples)
        ]
        votes: list[Outcomes] = await all_finished(voter.judge(texts) for voter in voters)
        failed, verdicts = {}, {}
        for text in texts:
            outcomes = [vote[text] for vote in votes]
            errors = [outcome for outcome in outcomes if isinstance(outcome, NoVerdictError)]
            counts["failures"] += len(errors)
            if errors:  # A mean over only the judges that answered would not be comparable within the group.
                worst = max(errors, key=lambda error: error.by_text)
                failed[text] = Failed(str(worst), by_text=worst.by_text)
            else:
                verdicts[text] = [outcome for outcome in outcomes if isinstance(outcome, Explained)]
        by_voter = list(zip(*(verdicts[text] for text in texts if text in verdicts), strict=True))

        def combined(own: list[Explained]) -> Explained:
            scores = own if len(texts) == 1 else map(percentile_rank, own, by_voter)
            names = [f"{voter.endpoint.model}: " if len(self.endpoints) > 1 else "" for voter in voters]
            reasons = [name + verdict.reason for name, verdict in zip(names, own, strict=True) if verdict.reason]
            return Explained(statistics.fmean(scores), "\n".join(dict.fromkeys(reasons)))

        return [failed[text] if text in failed else combined(verdicts[text]) for text in texts]

    def _server(self, endpoint: Endpoint) -> Send | None:
        return None if endpoint.base_url else self._servers[str(endpoint.model)]

    def _validate_call(self, columns: Sequence[str]) -> None:
        self._validate_columns(columns)
        options = self._options
        if not options.folder and (options.budget_calls, options.budget_tokens) != (None, None):
            raise ValueError("a budget is kept on disk. Give folder, such as the trainer's output_dir")
        if "://" in f"{options.folder}{options.cache}":
            raise ValueError("only grpo itself can keep a judge's files at a URI. Give a path")
        for endpoint in self.endpoints:
            if not endpoint.base_url and endpoint.model not in self._servers:
                raise Unavailable(f"only grpo itself can serve the judge {endpoint}. Give a server's base_url")

    def _validate_columns(self, columns: Sequence[str]) -> None:
        missing = [name for name in self._rubric.columns if name not in columns]
        if missing:
            raise ValueError(
                f"the rubric quotes {{{missing[0]}}}, which is not prompt, completion or a column of the data. "
                f"Correct it, or write {{{{{missing[0]}}}}} for the braces themselves"
            )


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip()
