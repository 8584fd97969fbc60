from unittest.mock import patch

from actors.runtime.placement import Placement
from actors.scoring.config import RewardPoolConfig
from actors.scoring.sync_workers import PinnedWorkers, SyncWorkers


def test_a_pool_that_has_failed_stops_growing_however_much_room_there_is():
    with patch.object(SyncWorkers, "_fill_to_minimum"):  # so that no Ray is needed
        workers = SyncWorkers(None, RewardPoolConfig(min_workers=2), Placement(2, 0.1), PinnedWorkers(["reward"]))
    workers.close()
    with patch.object(SyncWorkers, "_add", side_effect=AssertionError("it would try for ever")):
        workers.resize(room=4)
    assert workers.workers == []
