"""Which weights a run ends with in `model/`: its last checkpoint, or its best."""

import logging
from contextlib import suppress

from actors.errors import InputError, RunError
from pipeline.config.best import BestRule, best_rule
from pipeline.events import Control, Evaluated, Event
from pipeline.inputs.prepare import PreparedRun
from pipeline.report.run_report import write_report
from pipeline.run_folder.best import Choice, ranked_evaluations, read_choice
from pipeline.run_folder.folder import RunFolder

log = logging.getLogger("grpo")


def watch_for_best(prepared: PreparedRun, folder: RunFolder, event: Event) -> Control | None:
    """The callback that carries out `save_strategy: best`. It comes last, because a script's may change the metric."""
    rule = best_rule(prepared.config)
    if not (rule and isinstance(event, Evaluated) and event.step):
        return None
    steps = [line["step"] for line in ranked_evaluations(folder.path, rule, event.step) if line["step"]]
    if event.step not in steps:
        log.warning("The evaluation of step %d has no %s, so that step cannot be the best.", event.step, rule.metric)
    return Control(save=prepared.config.trl.save_strategy == "best" and steps[:1] == [event.step])


def write_model(prepared: PreparedRun, folder: RunFolder) -> None:
    trl, rule, checkpoints = prepared.config.trl, best_rule(prepared.config), folder.checkpoints()
    if not checkpoints:
        if folder.has_begun and any(line["step"] for line in folder.metrics.read(prepared.schedule.max_steps)):
            raise RunError(f"the run has trained, but {folder.path} shows no checkpoint, so there is no model.")
        return  # a callback ended the run before its first step
    # The last evaluation came after the last checkpoint, and may have displaced the best one. A finished run that only
    # chooses again deletes nothing, so that the user can go back to the earlier choice.
    if rule and not folder.holds_final_model():
        folder.prune(checkpoints[-1], trl.save_total_limit, rule)
    had_choice, choice = read_choice(folder.path), folder.choice_for(prepared.config)
    folder.export_model(choice)
    if not folder.holds_final_model():
        raise RunError(f"{folder.model} does not hold what was written there. The same command writes it again.")
    # If there is an older checkpoint, the last one has to stay, or the run would seem to have ended at the older one.
    if trl.save_strategy == "no" and len(checkpoints) == 1:
        folder.remove(checkpoints[-1], folder.model)

    if rule and choice:
        _explain(choice, rule, folder)
    elif rule and trl.load_best_model_at_end:
        log.warning("No checkpoint has a value of %s, so the model is the last one.", rule.metric)
    if choice != had_choice:
        with suppress(InputError):  # the run's own attempt at the report has warned of it
            write_report(folder.path)


def _explain(choice: Choice, rule: BestRule, folder: RunFolder) -> None:
    """Say which checkpoint was chosen, and what speaks against it."""
    log.info("The model is %s.", choice)
    first = ranked_evaluations(folder.path, rule, choice.last_step)[0]
    if first["step"] != choice.step:
        what = f"Step {first['step']}, which has no sound checkpoint," if first["step"] else "The starting model"
        log.warning("%s did at least as well, with %.4g.", what, first[rule.metric])
    edits = (folder.saved_config() or {"run": {}})["run"].get("edits", [])
    if edits and edits[-1]["step"] >= choice.step:
        log.warning("That step was scored before the rewards were edited, after step %d.", edits[-1]["step"])
