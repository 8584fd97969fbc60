"""What a sweep has reached, and the files that show it.

- `state`: the list of trials in `sweep.json`, and whether the sweep may resume.
- `outcome`: one trial's evaluations.
- `leaderboard`: the ranking, its verdict, and its tables for the terminal and for `trials.csv`.
- `report`: writes `report.html`, `best.yaml` and `trials.csv`.
"""
