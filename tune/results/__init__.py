"""What a sweep has reached, and the files that show it.

- `sweep_file`: the format of `sweep.json`.
- `state`: the trials of a sweep that runs. `changes` says whether it may resume.
- `outcome`: one trial's evaluations.
- `result`: how two evaluations compare.
- `leaderboard`: the ranking, its verdict, and its tables for the terminal and for `trials.csv`.
- `effects`: which keys mattered.
- `report`: writes `report.html`, `best.yaml` and `trials.csv`.
"""
