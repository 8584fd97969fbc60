"""What an evaluation's line in `metrics.jsonl` says of the prompts that it was made on."""

from typing import TYPE_CHECKING

from actors.types import Metrics

if TYPE_CHECKING:  # which the report has no other need to import
    from pipeline.inputs.prompt_sets import Prompts

PROMPTS_ID, ON_TRAINING_PROMPTS = "eval/prompts_id", "eval/on_training_prompts"
NOTHING_HELD_OUT = (
    "Every row of the evaluation data is a training row too, so these figures are on training prompts, and say "
    "nothing of new ones."
)


def prompt_marks(held_out: "Prompts") -> Metrics:
    """Without the `eval/` that all of an evaluation's metrics get. The id is a number, as every metric is."""
    marks: Metrics = {"prompts_id": int(held_out.digest()[:12], 16)}
    return marks | ({"on_training_prompts": 1} if held_out.is_trained_on else {})


def evaluation_label(line: Metrics) -> str:
    return "on training prompts" if line.get(ON_TRAINING_PROMPTS) else "held out"
