"""Reads a YAML file or a mapping, applies overrides, and validates the result as a `Config`.

schema       `Config`, whose fields are the sections, and the sections that the pipeline itself reads.
stages       The `stages` section.
load         The entry point, `load_config`: overrides, shorthand, relative paths and error messages.
yaml_text    Reads and writes YAML 1.2.
trl_options  Translates or refuses the options of `trl.GRPOConfig` that are not used as they are.
stored       Makes a run folder's own `config.yaml` usable again, even on another machine.
ray_job      What differs under `ray job submit`.

To add a config key, add a field with a default to its section's class, and a row to docs/configuration.md. The field of
`Config` in schema.py leads to that class, which lives beside the code that reads it. Overrides, error messages and
stored configs need nothing more. A resumed run refuses a changed key, unless run_folder/resume.py allows the change.
"""
