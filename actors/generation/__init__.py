"""Generators: sample completions from named versions of the policy."""
