"""An adapter that was saved before: its own tensors, and the embeddings that peft may have stored with them."""

from typing import TYPE_CHECKING, Any

from actors.errors import RunError

if TYPE_CHECKING:
    from actors.model.loading import ModelSource

_PREFIX = "base_model.model."


def load_adapter(base: Any, name: str, revision: str | None = None, trains: bool = False) -> Any:
    """Load an adapter strictly. By default peft only warns of a tensor without a layer, or a layer without one."""
    from peft import PeftModel

    return PeftModel.from_pretrained(base, name, revision=revision, is_trainable=trains, strict_adapter_check="error")


def base_tensors(source: "ModelSource") -> dict[str, Any]:
    """The tensors in the adapter's file that replace weights of the base, by their names in that file."""
    if not source.adapter:
        return {}
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(source.adapter, revision=source.adapter_revision)
    trained = getattr(config, "modules_to_save", None) or ()
    return {
        name: tensor
        for name, tensor in _tensors(source).items()
        if not is_adapter_tensor(name) and not any(f".{module}." in name for module in trained)
    }


def is_blank(source: "ModelSource") -> bool:
    """Whether the adapter is untrained, like a new one that a TRL script hands over as a folder."""
    tensors = _tensors(source)
    return not any(tensors[name].any() for name in tensors if ".lora_B" in name or ".lora_embedding_A" in name)


def _tensors(source: "ModelSource") -> dict[str, Any]:
    from peft import load_peft_weights

    return load_peft_weights(str(source.adapter), "cpu", revision=source.adapter_revision)


def is_adapter_tensor(name: str) -> bool:
    return ".lora_" in name or ".trainable_tokens_" in name


def load_embeddings(model: Any, tensors: dict[str, Any]) -> None:
    """Give the base the embeddings that an earlier fine-tune resized or changed. They stay frozen, as in peft."""
    if not tensors:
        return
    import torch

    given = {name.removeprefix(_PREFIX).replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    modules = {name for name, module in model.named_modules() if module in layers}
    strays = [name for name in given if name.rpartition(".")[0] not in modules]
    if strays:
        raise RunError(f"it holds {strays[0]}, which is neither an adapter's weight nor this model's embeddings")
    model.resize_token_embeddings(len(next(iter(given.values()))), mean_resizing=False)
    with torch.no_grad():
        for name, tensor in given.items():
            model.get_parameter(name).copy_(tensor)
