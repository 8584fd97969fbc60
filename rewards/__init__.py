"""The built-in rewards. They take text or chat completions and need no Ray. A config can name those in `__all__`.

_length, _format, _patterns, _variety, _thinking, _json_format  score the form of a completion
_correctness, _code                                             check its answer
_judge, _reward_model                                           ask another model
_environment                                                    reports an environment's own reward
_adaptive                                                       weights another reward
tools                                                           has tools for the model to call, and no rewards
_text, _reasoning                                               read a completion's text and its reasoning section
_transcript                                                     writes an episode out for another model
_traits, _options, _failure                                     declare options, validate them, and report a failure
_checker, _checker_main                                         limit the time that a check may take

A stored reward state may hold a pickled built-in, so the modules and classes that such a pickle names must not move.
"""

# Imports in this package are relative, so that it can be loaded under another name beside a user's own rewards.py.
from . import tools as tools
from ._adaptive import adaptive
from ._code import code
from ._correctness import correctness
from ._environment import environment_reward
from ._format import incremental_format, integer, soft_format, strict_format
from ._json_format import json_format
from ._judge import judge
from ._length import length
from ._patterns import regex
from ._reward_model import reward_model
from ._thinking import thinking
from ._variety import diversity, repetition

__all__ = [
    "adaptive",
    "code",
    "correctness",
    "diversity",
    "environment_reward",
    "incremental_format",
    "integer",
    "json_format",
    "judge",
    "length",
    "regex",
    "repetition",
    "reward_model",
    "soft_format",
    "strict_format",
    "thinking",
]
