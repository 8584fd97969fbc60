"""The part of `grpo check` about tools: what the model is offered, a sample call, and what `reset` writes."""

import json
import logging
from contextlib import closing
from dataclasses import replace

from actors.environments.calls import Call, Environments, EpisodeLostError
from actors.errors import InputError, RunError
from pipeline.cluster.actors import Actors
from pipeline.cluster.gathering import Gathering
from pipeline.cluster.plan import Plan
from pipeline.cluster.shipping import RewardPoolSpec, pack, sent_from_here
from pipeline.config.tools import key_of
from pipeline.driver.event_loop import run_to_end
from pipeline.inputs.encoding import row_options
from pipeline.inputs.prepare import PreparedRun
from pipeline.inputs.prompts import PromptRow
from pipeline.inputs.tool_text import TemplateRefusalError
from pipeline.inputs.toolset import Toolset, try_sample_call
from pipeline.text import escaped

log = logging.getLogger("grpo")

_FirstRows = dict[str | None, PromptRow]  # by the environment's name


def quoted(text: str) -> str:
    return "".join(f"  | {line}\n" for line in escaped(text).split("\n"))


def describe_tools(prepared: PreparedRun, toolset: Toolset) -> str:
    blocks = []
    for name, schemas in toolset.schemas.items():
        whose = "" if name is None else f" of the environment {name!r}"
        lines = "".join(f"  {json.dumps(schema, ensure_ascii=False)}\n" for schema in schemas) or "  none\n"
        blocks.append(escaped(f"Tools{whose}, as the chat template gets them\n{lines}"))
    _warn_if_hidden(prepared, toolset)
    if toolset.chat_template:
        blocks.append(
            "The model's chat template changes earlier turns when a result is added, so TRL's prefix-preserving "
            "version of it is used, and is saved with the model.\n"
        )
    if sample := try_sample_call(toolset, prepared.config, prepared.model.tokenizer, prepared.sampling.stop_ids):
        blocks += [
            f"A sample call as the chat template writes it\n{quoted(sample.written)}"
            f"  The parser reads it back as {escaped(json.dumps(sample.parsed, ensure_ascii=False))}\n",
            f"What a result adds between two turns. It counts towards the completion.\n{quoted(sample.result)}",
        ]
    return "\n".join(blocks)


def _warn_if_hidden(prepared: PreparedRun, toolset: Toolset) -> None:
    options, messages = prepared.config.trl.chat_template_kwargs or {}, [{"role": "user", "content": "?"}]
    for schemas in filter(None, toolset.schemas.values()):
        shown = prepared.model.tokenizer.decode(toolset.text.conversation_ids(messages, options | {"tools": schemas}))
        if not all(schema["function"]["name"] in shown for schema in schemas):
            log.warning(
                "The chat template does not show the tools to the model, which knows of them only what the prompt "
                "says. Describe them in data.system_prompt or data.few_shot, or use a template that reads `tools`."
            )
            return


def prompts_after_reset(prepared: PreparedRun, toolset: Toolset, plan: Plan) -> str:
    """Each environment's first training prompt. `reset` runs on a worker, so that it has its deadline."""
    rows: _FirstRows = {}
    for row in (row for prompts in (prepared.train, *prepared.stage_data.values()) for row in prompts):
        rows.setdefault(toolset.environment_of(row.columns, row.where), row)
        if len(rows) == len(toolset.schemas):
            break
    with sent_from_here(pack(prepared.config, [])) as spec:
        observations = run_to_end(_observations(prepared, toolset, plan, spec, rows))
    blocks = []
    for (name, row), observation in zip(rows.items(), observations, strict=True):
        whose = "" if name is None else f" of {name!r}"
        text = prepared.model.tokenizer.decode(_prompt_ids(prepared, toolset, row, observation))
        blocks.append(escaped(f"The first prompt{whose} as the model sees it, after reset ({row.where})\n"))
        blocks[-1] += quoted(text)
    return "\n".join(blocks)


async def _observations(
    prepared: PreparedRun, toolset: Toolset, plan: Plan, spec: RewardPoolSpec, rows: _FirstRows
) -> list[str]:
    config = prepared.config
    one_worker = config.environment_pool.model_copy(update={"min_workers": 1, "max_workers": 1})
    assert plan.environment_workers
    with closing(Actors(plan.hardware, Gathering(config.coordinator.resources_timeout_s))) as actors:
        environments = actors.start_environments(
            config.model_copy(update={"environment_pool": one_worker}), spec, replace(plan.environment_workers, count=1)
        )
        assert environments
        await actors.started()
        return [await _reset(environments, toolset, name, row) for name, row in rows.items()]


async def _reset(environments: Environments, toolset: Toolset, name: str | None, row: PromptRow) -> str:
    try:
        lease = await environments.lease(name, alone=True)
        outcome = await (await lease.start(Call("reset", None, toolset.reset_arguments(row.content, row.columns))))
    except EpisodeLostError as error:
        raise RunError(f"{key_of(name)}: no episode could start for {row.where}: {error}.") from None
    lease.release(reusable=True)
    if outcome.error is not None:
        raise InputError(f"{key_of(name)}: reset failed on {row.where}: {outcome.cause}. Correct it or the data.")
    return str(outcome.value)


def _prompt_ids(prepared: PreparedRun, toolset: Toolset, row: PromptRow, observation: str) -> list[int]:
    assert not isinstance(row.content, str)
    if not observation and not any(message["content"] for message in row.content):
        raise InputError(
            f"the prompt of {row.where} is empty. Have reset return the task as text, or set data.prompt_column."
        )
    options = (prepared.config.trl.chat_template_kwargs or {}) | row_options(row.columns, row.where, True)
    options |= toolset.template_options(row.columns, row.where)
    longest = max(prompts.longest for prompts in prepared.prompt_sets)
    try:
        ids = toolset.text.prompt_ids(row.content, observation, options, longest)
    except TemplateRefusalError as error:
        raise InputError(f"{row.where}, with the text from reset: {error}. Correct either.") from None
    if ids is None:
        raise InputError(
            f"with the text from reset, the prompt of {row.where} has over {longest} tokens. Shorten that text, or "
            "make more room with data.max_prompt_tokens or a lower trl.max_completion_length."
        )
    return ids
