"""What generators are asked for under some options of TRL."""

from functools import cache

from actors.model.loading import ModelSource
from pipeline.config.schema import TrlConfig
from pipeline.inputs.model import inspect_source
from pipeline.inputs.sampling import for_training


@cache
def _inspected(model):
    return inspect_source(ModelSource(str(model)))


def sampling_for(model, **trl):
    options = TrlConfig(**{"num_generations": 4, "max_completion_length": 8} | trl)
    return for_training(options, _inspected(model), chat=False)
