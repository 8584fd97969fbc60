"""Methods that vLLM adds to each of its workers."""

from typing import Any


class WeightUpdates:
    model_runner: Any

    def repack_tied_head(self) -> None:
        """On a CPU the output head is a packed copy of the embeddings, which reloading leaves as it was."""
        from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

        for module in self.model_runner.get_model().modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, UnquantizedEmbeddingMethod):
                method.process_weights_after_loading(module)
