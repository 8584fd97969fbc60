"""Moving the learners' new weights to the generators.

- `sync.py`: `WeightSync.sync(version)`, which the coordinator calls after each batch.
- `transfer.py`: `Transfer`, the interface that a transport implements.
- `files.py`: the transport that sends weights as files through Ray's object store.
- `layers.py`: a learner's whole model, read a layer at a time.

A transfer has two phases. `send` takes the weights from the learners, and may copy them to the generators. `catch_up`
loads them into one generator's engine, and the router calls it only when that cannot disturb an older version.

CONTRIBUTING.md gives the steps for adding a transport.
"""
