"""Your reward functions, written as for TRL. Try them with `grpo check config.yaml`.

Each gets one prompt's completions and returns a number for each, or None where it does not apply. It can also ask for
`prompts`, `completion_ids` and any column of the data, such as `answer`, by name.
"""


def brevity(completions: list[list[dict[str, str]]]) -> list[float]:
    """1 for up to 20 words, falling to 0 at 30. An empty reply gets 0, or saying nothing would pay."""
    counts = [len(completion[-1]["content"].split()) for completion in completions]
    return [min(1.0, max(0.0, (30 - count) / 10)) if count else 0.0 for count in counts]
