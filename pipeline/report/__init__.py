"""What people read about a run afterwards: `report.html`, which is one file that works offline, and the model card.

- `run_report`: the sections of a run's report. `bottleneck` supplies the verdict on its speed.
- `page`, `charts`: HTML blocks and SVG charts, which a sweep's report uses too.
- `cost`: what the judges have cost, which every command's summary gives too.
- `intervals`: confidence intervals for means over prompts.
- `results`: a result of `grpo eval` as a table. `selection` says what chose a model, and so which results test it.
- `model_card`: the README of a trained model.
"""
