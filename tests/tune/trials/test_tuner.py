import threading

import pytest

from actors.errors import RunError
from tune.trials import trainable
from tune.trials.tuner import SearchPlan, run_search


@pytest.mark.slow
@pytest.mark.usefixtures("local_ray")
def test_the_sweep_closes_when_ray_tune_gives_a_trial_up(monkeypatch):
    monkeypatch.setattr(trainable.GrpoTrial, "step", lambda _: 1 / 0)
    closing = threading.Event()
    with pytest.raises(RunError, match="Ray Tune failed"):
        run_search(SearchPlan(1, names=["trial-001"]), lambda _: pytest.fail("no result is due"), closing, lambda: None)
    assert closing.is_set(), "or its run would keep its learners"
