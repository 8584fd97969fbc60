import asyncio
from collections import Counter

import pytest

from rewards import judge
from rewards._judge import limiter
from tests.judges import scripted_server


@pytest.fixture
def server():
    with scripted_server() as server:
        yield server


@pytest.fixture
def counts():
    return Counter()


@pytest.fixture
def make(server, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr(limiter, "_FIRST_BACKOFF_S", 0.02)

    def make(**options):
        made = judge(
            **{"model": "m", "base_url": server.url, "rubric": "Is it good?", "folder": str(tmp_path)} | options
        )
        made.warm_up()
        return made

    return make


@pytest.fixture
def ask(make, counts):
    """Each call builds a new judge on a new event loop, as a restart would."""

    def ask(completions, columns=None, **options):
        reward = make(**options)
        return asyncio.run(reward(completions, log_count=lambda name, n: counts.update({name: n}), **columns or {}))

    return ask
