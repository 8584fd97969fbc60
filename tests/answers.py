"""Greedy decoding without a cache or a batch, as a reference for what a model should answer."""

import torch

from tests.tiny import END_OF_TURN, EOS, make_tokenizer


@torch.no_grad()
def greedy_answer(model, messages, max_tokens=8):
    tokenizer = make_tokenizer()
    prompt, answer = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"], []
    while len(answer) < max_tokens and not {EOS, END_OF_TURN} & set(answer):
        answer.append(int(model(input_ids=torch.tensor([prompt + answer])).logits[0, -1].argmax()))
    return tokenizer.decode(answer, skip_special_tokens=True)
