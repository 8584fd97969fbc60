"""An episode so far, as messages and as tokens. Tokens are only ever appended."""

from array import array
from dataclasses import dataclass, field
from typing import Any

from actors.types import Candidates, Completion, FinishReason, Prompt, ToolUse
from pipeline.data.messages import Messages


@dataclass
class Transcript:
    prompt_messages: Messages  # with what `reset` added
    prompt: Prompt
    first_version: int
    last_version: int
    messages: Messages = field(default_factory=list)
    ids: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    loss_mask: bytearray = field(default_factory=bytearray)
    candidates: Candidates | None = None
    calls: int = 0
    errors: int = 0
    finish_reason: FinishReason = "failed"

    def context(self) -> Prompt:
        """What the model continues in its next turn."""
        return Prompt((*self.prompt.ids, *self.ids), is_chat=True)

    def add_turn(self, turn: Completion, message: dict[str, Any]) -> None:
        if not self.ids:
            self.first_version = turn.first_version
        self.last_version, self.finish_reason = turn.last_version, turn.finish_reason
        self.messages.append(message)
        self.ids.extend(turn.ids)
        self.logprobs.extend(turn.logprobs)
        self.loss_mask.extend(turn.loss_mask)
        if turn.candidates:
            self.candidates = self.candidates or Candidates()
            self.candidates.ids.extend(turn.candidates.ids)
            self.candidates.counts.extend(turn.candidates.counts)

    def add_results(self, ids: list[int], messages: Messages) -> None:
        """These tokens were not sampled, so they are masked. As in TRL, each is its own only candidate."""
        self.messages += messages
        self.ids.extend(ids)
        self.logprobs.extend([0.0] * len(ids))
        self.loss_mask.extend(bytes(len(ids)))
        if self.candidates:
            self.candidates.ids.extend(ids)
            self.candidates.counts.extend([1] * len(ids))

    def completion(self) -> Completion:
        tokens, versions = (self.ids, self.logprobs, self.loss_mask), (self.first_version, self.last_version)
        use = ToolUse(self.calls, self.errors)
        return Completion(self.prompt, *tokens, self.finish_reason, *versions, self.candidates, use)
