"""A model that says what a script tells it to, with its real log-probabilities, for our engine and for TRL's."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import torch

from actors.learning.trainer import Learner
from actors.types import Group, PartialCompletion
from tests.tiny import make_model, plain_logprobs

GROUP = 4
OPENING = "<|im_start|>assistant\n"


def calling(tool, **arguments):
    return f"<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>"


def save_scripted_model(folder, tokenizer):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "max_position_embeddings": 4096}
    make_model(vocab_size=len(tokenizer), **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Script:
    """For each question, the turns of its four episodes. An episode is known again by its first turn."""

    def __init__(self, tokenizer, episodes):
        self.tokenizer, self.episodes = tokenizer, episodes
        self.contexts = []  # all that the sampler was asked to continue

    def reply(self, context, number):
        self.contexts.append(tuple(context))
        text = self.tokenizer.decode(context)
        question = next(question for question in self.episodes if question in text)
        _, *turns = text.partition(question)[2].split(OPENING)
        episodes = self.episodes[question]
        if len(turns) == 1:
            return self._encode(episodes[number % GROUP][0])
        own = next(each for each in episodes if turns[0].startswith(each[0] + "<|im_end|>"))
        return self._encode(own[min(len(turns), len(own)) - 1])

    def _encode(self, text):
        """A character at a time, so that decoding and encoding again would give other ids."""
        pieces = text.replace("<tool_call>", "\0").replace("</tool_call>", "\1")
        tags = {"\0": "<tool_call>", "\1": "</tool_call>"}
        ids = [token for piece in pieces for token in self.tokenizer.encode(tags.get(piece, piece))]
        return [*ids, self.tokenizer.eos_token_id]

    @contextmanager
    def playing(self):
        """Yields a list that gets the samples of every batch that the learner trains on."""
        samples, train_on = [], Learner.train_on

        @torch.no_grad()
        def decode(model, requests, version, *_):
            for request in requests:
                whole = self.reply(request.prompt.ids, request.id)
                ids = whole[: request.sampling.max_tokens]
                turn = PartialCompletion(request.prompt, ids, plain_logprobs(model, request.prompt.ids, ids).tolist())
                yield Group(request.id, (turn.ended(ids == whole, version, version),))

        def noting(learner, batch):
            samples.extend(batch.samples)
            return train_on(learner, batch)

        with patch("actors.generation.transformers_engine.decode", decode), patch.object(Learner, "train_on", noting):
            yield samples
