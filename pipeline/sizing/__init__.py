"""What a run's models need of a GPU, estimated from their `config.json`.

- `gpus.py`: the memory of each kind of GPU, and the speeds that the estimates of time assume.
- `model_shape.py`: a model's dimensions.
- `batch_size.py`: how much a step samples and trains on.
- `generators.py` and `learners.py`: the memory and the time that each role needs, and the settings that make it fit.
- `learner_memory.py`: the sums behind a learner's memory.
"""
