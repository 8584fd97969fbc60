"""Sending the driver's tokenizer to the actors, exactly as it is."""

import importlib
import inspect
import pickle
import uuid
from pathlib import Path
from typing import Any

from ray import cloudpickle


def pickle_tokenizer(tokenizer: Any) -> bytes:
    """Under `trust_remote_code`, its class is in transformers' cache of modules, so those files have to go with it."""
    module, code = type(tokenizer).__module__, {}
    if module.startswith("transformers_modules."):
        files = Path(inspect.getfile(type(tokenizer))).parent.glob("*.py")
        code = {Path(*module.split(".")[:-1], file.name): file.read_bytes() for file in files}
    return pickle.dumps((code, cloudpickle.dumps(tokenizer)))


def unpickle_tokenizer(pickled: bytes) -> Any:
    from transformers.dynamic_module_utils import HF_MODULES_CACHE, create_dynamic_module

    code, data = pickle.loads(pickled)
    for name, source in code.items():
        create_dynamic_module(name.parent)
        partial = Path(HF_MODULES_CACHE, name.parent, uuid.uuid4().hex)  # Other actors may be writing the same file.
        partial.write_bytes(source)
        partial.replace(partial.with_name(name.name))
        importlib.invalidate_caches()
    tokenizer = pickle.loads(data)
    if code:
        tokenizer.register_for_auto_class()  # so that checkpoints get the code too
    return tokenizer
