"""Reads a YAML file or a mapping, applies overrides, and validates the result as a `Config`.

schema       `Config`, whose fields are the sections, and the sections that the pipeline itself reads.
stages       The `stages` section.
tokenizer    The `tokenizer` section.
tools        The keys `tools` and `environment`, and the rewards that an environment adds.
best         Which evaluation is the best, according to `trl.metric_for_best_model`.
generation   `trl.generation_kwargs`, in the spellings of transformers and of vLLM.
load         The entry point, `load_config`: overrides, shorthand, relative paths and error messages.
yaml_text    Reads and writes YAML 1.2.
trl_options  Translates or refuses the options of `trl.GRPOConfig` that are not used as they are, also for scripts.
stored       Makes a run folder's own `config.yaml` usable again, even on another machine.
ray_job      What differs under `ray job submit`.

The sections that actors read are defined beside those actors, and the `data` section is defined in `pipeline/data/`.
CONTRIBUTING.md gives the steps for adding a key. Overrides, error messages and stored configs need no code for it.
"""
