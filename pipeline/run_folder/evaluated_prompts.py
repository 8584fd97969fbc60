"""What an evaluation's line in `metrics.jsonl` records about the prompts that were evaluated."""

from typing import TYPE_CHECKING

from actors.types import Metrics

if TYPE_CHECKING:  # the report should not have to import the tokenizers
    from pipeline.inputs.prompt_sets import Prompts

PROMPTS_ID = "eval/prompts_id"
ON_TRAINING_PROMPTS = "eval/on_training_prompts"
NOTHING_HELD_OUT = (
    "Every row of the evaluation data is a training row too, so these figures are on training prompts, and say "
    "nothing of new ones."
)


def prompt_marks(held_out: "Prompts") -> Metrics:
    """Return the marks without their `eval/` prefix. The id is a number because every metric has to be."""
    marks: Metrics = {"prompts_id": int(held_out.digest()[:12], 16)}
    return marks | ({"on_training_prompts": 1} if held_out.is_trained_on else {})


def evaluation_label(line: Metrics) -> str:
    return "on training prompts" if line.get(ON_TRAINING_PROMPTS) else "held out"
