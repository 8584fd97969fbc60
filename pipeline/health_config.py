"""The `health` section of the config."""

from actors.section import Section


class HealthConfig(Section):
    pass
