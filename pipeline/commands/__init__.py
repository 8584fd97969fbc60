"""What the commands before and after training do. `pipeline/cli.py` reads their arguments.

- `exit_codes`: turns errors into exit codes, and keeps stdout for results.
- `init`, `score`, `audit`, `check`: the commands that come before a run.
  `labels`, `agreement` and `label_report` are the input, statistics and output of `score --labels`.
  `planning` and `tool_preview` are the parts of `check` about hardware and about tools.
- `trained_run`, `trained_model`: open a run folder, and load its weights as one model.
- `eval`, `export`, `chat`, `report`: the commands that come after a run.
  `comparison` has the statistics of `eval`, and `pairing` makes several runs comparable.
  `chat_tools` calls a run's tools for `chat`.
"""
