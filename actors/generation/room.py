"""How much work a generator has, as far as the coordinator knows."""

from actors.generation.config import GeneratorsConfig

_VLLM_SEQUENCES = 128  # vLLM's own default for max_num_seqs
_LEAST_QUEUE = 32


class Room:
    """Counts completions. A generator gets a few more than it can run, and the rest wait for whichever is free first.

    A group comes back only with its longest completion, when most of its places have long been free. So `ended` is
    asked of the generator itself.
    """

    def __init__(self, config: GeneratorsConfig) -> None:
        is_vllm = config.engine == "vllm"
        self._places = config.vllm_args.get("max_num_seqs") or _VLLM_SEQUENCES if is_vllm else config.chunk_size
        self._limit = self._places + max(self._places // 4, _LEAST_QUEUE)
        self.taken = 0  # routed to the generator, and not yet back
        self.returned = 0  # in the generator's life
        self.ended = 0  # in its life, when it last said so

    @property
    def unfinished(self) -> int:
        return self.taken - max(0, self.ended - self.returned)

    @property
    def is_full(self) -> bool:
        return self.unfinished >= self._limit

    def ended_when_none_waits(self) -> int:
        """The value of `ended` at which every completion that is left has a place."""
        return self.returned + self.taken - self._places
