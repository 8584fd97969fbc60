"""Moving the learners' new weights to the generators.

- `sync.py`: `WeightSync.sync(version)`, which the coordinator calls after each batch.
- `transfer.py`: `Transfer`, the interface that a transport implements.
- `files.py`: the transport that sends weights as files through Ray's object store.

To add a transport, write a module like `files.py` with a `Transfer`, and choose it in `WeightSync.sync`. Its sender
runs on every learner, through `send_weights`. Its receiver is a method of the generator actor
(`generation/actor.py`), which the transfer reaches through `call`. What it needs of an engine is a protocol like
`LoadsFiles`, added to the bases of `Engine`. The coordinator and the router do not change.
"""
