"""The run folder: everything that a run stores, written so that a crash at any moment loses no checkpoint.

- `folder`, `remote`: the folder on a file system, and in an object store.
- `resume`: where an attempt starts, and which changes to the config it accepts.
- `lease`: keeps a second job out of the folder.
- `checkpoint_files`: the files of a checkpoint, and how damage to them is found.
- `best`: which checkpoint is the best, and the record that `model/` holds it.
- `copies`: the copies of the rewards' files and of an uploaded model.
- `evaluations`: the results of `grpo eval`.
- `readers`: reads the folder back, for reports, sweeps and the commands that follow training.
- `transcripts`: reads an episode in `completions/` as the turns to show.
"""
