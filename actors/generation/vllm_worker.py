"""What runs inside each of vLLM's workers. vLLM imports this module there, before it builds the transfer engine."""

import logging
from pathlib import Path
from typing import Any

from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from actors.generation.vllm_engine import lora_request
from actors.generation.vllm_weights import BACKEND
from actors.weights.channel import Channel, ordered_checksum
from actors.weights.transfer import Rendezvous


def _leave_seeded_generators_alone() -> None:
    """After part of a prompt, vLLM rewinds the request's random generator. A CPU's cannot, which ends the engine."""
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    keep_books = CPUModelRunner._bookkeeping_sync

    def without_generators(runner: Any, *arguments: Any, **keywords: Any) -> Any:
        generators, runner.input_batch.generators = runner.input_batch.generators, {}
        try:
            return keep_books(runner, *arguments, **keywords)
        finally:
            runner.input_batch.generators = generators

    CPUModelRunner._bookkeeping_sync = without_generators


if current_platform.is_cpu():
    _leave_seeded_generators_alone()


class LayerReceiver(NCCLWeightTransferEngine):
    """vLLM's NCCL engine on a `Channel`, which adds a deadline, checksums and gloo, and loads a layer in one call."""

    channel: Channel | None = None

    def parse_init_info(self, init_dict: dict[str, Any]) -> dict[str, Any]:
        return init_dict

    def init_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self.shutdown()
        rank = init_info["first_rank"] + self.parallel_config.rank
        self.channel = Channel(Rendezvous(**init_info["at"]), rank, self.device)

    def start_weight_update(self) -> None:
        self._loaded: set[str] | None = set()  # None if this architecture does not say
        super().start_weight_update()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        assert self.channel
        if layer := self.channel.receive():
            with self.channel.noting_failure():
                loaded = self.model.load_weights((name, layer.pop(name)) for name in list(layer))  # frees as it goes
                self._loaded = None if loaded is None or self._loaded is None else self._loaded | set(loaded)

    def finish_weight_update(self) -> None:
        assert self.channel
        # vLLM would print a warning for each module that got nothing, and go on with its old weights.
        logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").setLevel(logging.ERROR)
        with self.channel.noting_failure():
            super().finish_weight_update()
            # Online quantisation adds parameters that no checkpoint has.
            if self._loaded is not None and self.model_config.quantization is None:
                missing = sorted(dict(self.model.named_parameters()).keys() - self._loaded)
                if missing:
                    raise RuntimeError(f"vLLM got no new values for {missing[0]}")
        logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").setLevel(logging.NOTSET)

    def shutdown(self) -> None:
        if self.channel:
            self.channel.close()


WeightTransferEngineFactory.register_engine(BACKEND, LayerReceiver)


class WeightUpdates:
    """Methods that vLLM adds to its worker."""

    model_runner: Any
    vllm_config: Any
    weight_transfer_engine: Any

    def load_folder(self, folder: str | None) -> None:
        """With no folder, it loads the model that the engine started with, which vLLM would otherwise forget."""
        config = self.vllm_config.model_config
        base = config.model, config.model_weights, config.revision
        self.reload_weights(weights_path=folder)  # type: ignore[attr-defined]
        config.model, config.model_weights, config.revision = base

    def stream_problem(self) -> str | None:
        return self.weight_transfer_engine.channel.problem

    def parameter_checksums(self) -> list[int]:
        return [ordered_checksum(parameter) for parameter in self.model_runner.get_model().parameters()]

    def load_adapter(self, name: str, number: int, folder: str) -> list[str]:
        """Returns the adapter's experts for which the model has no layer. vLLM passes over them in silence.

        This is one call because any step between two may evict the adapter, to make room for those that are running.
        """
        if not self.model_runner.lora_manager.add_adapter(lora_request(name, number, Path(folder))):
            raise RuntimeError(f"vLLM did not accept the adapter of {name}")
        manager = self.model_runner.lora_manager._adapter_manager
        names = manager.get_adapter(number).loras
        return [each for each in names if each.endswith(".experts") and each not in manager.modules]

    def repack(self) -> None:
        """Call it once after each reload. On a CPU, vLLM packs a tied head and the experts only when it first loads."""
        on_cpu = current_platform.is_cpu()
        for module in self.model_runner.get_model().modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, UnquantizedEmbeddingMethod):
                method.process_weights_after_loading(module)
            elif isinstance(method, UnquantizedFusedMoEMethod) and hasattr(module, "w13_weight") and on_cpu:
                method.moe_kernel.fused_experts.process_weights_after_loading(module)
