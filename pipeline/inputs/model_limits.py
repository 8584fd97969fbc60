"""Prompts and lengths that the model cannot take, although they fit its context."""

from collections.abc import Sequence

from actors.errors import InputError
from pipeline.config.schema import Config
from pipeline.inputs.model import StartingModel
from pipeline.inputs.prompt_sets import Prompts


def check_tokens(model: StartingModel, prompt_sets: Sequence[Prompts]) -> None:
    """Some published tokenizers have tokens that their model lacks, which is harmless until one is used."""
    rows, tokenizer = model.embedding_rows, model.tokenizer
    if rows is None or max(tokenizer.get_vocab().values()) < rows:
        return
    fix = "Call resize_token_embeddings(len(tokenizer)) on the model and save it, or use its own tokenizer."
    for prompt in (prompt for prompts in prompt_sets for prompt in prompts):
        if (token := max(prompt.ids)) >= rows:
            raise InputError(
                f"model: its embeddings have {rows} rows, but {prompt.where} has the token "
                f"{tokenizer.convert_ids_to_tokens(token)!r}, whose id is {token}. {fix}"
            )
    if tokenizer.eos_token_id >= rows:
        raise InputError(
            f"model: its embeddings have {rows} rows, so it can never write the end-of-text token "
            f"{tokenizer.eos_token!r}, whose id is {tokenizer.eos_token_id}. {fix}"
        )


def check_rope(model: StartingModel, prompt_sets: Sequence[Prompts], config: Config) -> None:
    """LongRoPE rescales all positions of a batch when its longest row passes a length; vLLM, when its context does.

    The sampler and the learner make different batches, so they agree only if every row stays on one side of it.
    """
    switch, used = model.rope_switch, [prompts for prompts in prompt_sets if prompts]
    if switch is None or min(min(prompts.lengths) for prompts in used) > switch:
        return
    prompt, completion = max(prompts.longest for prompts in used), config.trl.max_completion_length
    if (config.generators.max_model_len or 0) > switch:
        cause, fix = f"generators.max_model_len is {config.generators.max_model_len}", "that"
    elif prompt + completion > switch:
        cause = f"a prompt of {prompt} tokens and trl.max_completion_length make {prompt + completion}"
        fix = "trl.max_completion_length or data.max_prompt_tokens"
    else:
        return
    raise InputError(
        f"model: it rescales all its positions past {switch} tokens (LongRoPE), and {cause}, so the sampler and the "
        f"learner would disagree. Lower {fix}. To use the long scale at every length, give a copy of the model whose "
        "config.json has the values of long_factor as its short_factor too."
    )
