"""Moving the learners' new weights to the generators.

- `sync.py`: `WeightSync.sync(version)`, which the coordinator calls after each batch. It chooses the transport.
- `transfer.py`: what the transports have in common, and what they may ask of the learners and the generators.
- `files.py`: the transport that sends weights as files through Ray's object store.
- `stream.py` and `channel.py`: the transport that broadcasts a whole model from a learner's GPU into vLLM.
- `layers.py`: a learner's whole model, read a layer at a time, for both transports.

CONTRIBUTING.md gives the steps for adding a transport.
"""
