"""A result of `grpo eval` as a table with a caption, for the terminal, the report and the model card."""

from pipeline.report.intervals import Estimate
from pipeline.run_folder.evaluations import Interval, Result
from pipeline.run_folder.readers import NOTHING_HELD_OUT


def heading(result: Result) -> str:
    if result.name == result.data:
        return result.name or "Unnamed prompts"
    return f"{result.name} ({result.data})"


def as_rows(result: Result) -> list[list[str]]:
    """Return the table's rows, with the header first. Two models get a column each, and more get a row each."""
    names = [model.name for model in result.models]
    if len(names) == 2:
        rows = [["", *names, "difference", "prompts"]]
        for name, found in result.measures.items():
            rows.append([name, *map(_text, found.means), _text(found.differences[1], "+"), str(found.prompts)])
        return rows
    rows = [["", "model", "mean", f"difference from {names[0]}", "prompts"]]
    for name, found in result.measures.items():
        rows.append([name, names[0], _text(found.means[0]), "", str(found.prompts)])
        for model, mean, difference in list(zip(names, found.means, found.differences, strict=True))[1:]:
            rows.append(["", model, _text(mean), _text(difference, "+"), ""])
    return rows


def caption(result: Result) -> str:
    first, *others = result.models
    prompts = f"{result.prompts} {'training' if result.on_training_prompts else 'held-out'} prompts"
    prompts += f" from {result.data}" if result.data else ""
    if result.is_against_base:
        sentences = [f"Step {others[0].step} against the model that training started from, on {prompts}."]
    else:
        steps = ", ".join(f"{model.name} at step {model.step}" for model in result.models)
        sentences = [
            f"The models are {steps}. Each is compared with the first, on {prompts}.",
            f"Every model is prompted as it was trained, and all are scored with the rewards of {first.name}.",
        ]
    if result.on_training_prompts:
        sentences.append(NOTHING_HELD_OUT)
    if result.left_out:
        sentences.append(f"Left out, because they are training rows too: {result.left_out}.")
    if result.not_shared:
        sentences.append(f"Left out, because they are not held-out prompts of every run: {result.not_shared}.")
    how = f"{result.samples} sampled at temperature {result.temperature:g}" if result.temperature else "one greedy"
    sentences.append(
        f"Completions per prompt: {how}. In brackets are 95% intervals over prompts; the difference is paired, and has "
        "a star if its interval excludes 0."
    )
    if len(others) > 1:
        sentences.append("Each interval stands alone, so among many models about one in 20 gets a star by chance.")
    if result.passing:
        sentences.append(f"A pass is {result.passing.reward} of at least {result.passing.at_least:g}.")
    for reward in dict.fromkeys(name for model in result.models for name in model.failures):
        counts = " and ".join(f"{model.failures.get(reward, 0)} of {model.name}" for model in result.models)
        sentences.append(f"Completions on which {reward} failed get its worst score: {counts}.")
    return " ".join(sentences)


def _text(found: Interval | None, sign: str = "") -> str:
    if found is None:
        return "n/a"
    if found.low is None or found.high is None:
        return f"{found.mean:{sign}.3f}"
    star = " *" if sign and Estimate(found.mean, found.low, found.high).excludes_zero else ""
    return f"{found.mean:{sign}.3f} [{found.low:{sign}.3f}, {found.high:{sign}.3f}]{star}"
