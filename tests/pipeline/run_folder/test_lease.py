import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest

from actors.errors import InputError, RunError
from pipeline.run_folder import lease
from pipeline.run_folder.lease import Lease

HOLDER = """
import pathlib, sys
from pipeline.run_folder.lease import Lease

with Lease(pathlib.Path(sys.argv[1])).held():
    input("held\\n")
"""


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_EVERY_S", 0.1)


@pytest.fixture
def elsewhere(monkeypatch):
    """Every lease is made on a machine of its own."""
    monkeypatch.setattr(lease, "_machine", lambda: str(time.monotonic_ns()))


def test_the_lease_of_a_killed_process_on_this_machine_expires_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_EXPIRY_S", 1e9)
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match=f"process {holder.pid} on"), Lease(tmp_path).held():
            pass
        holder.send_signal(signal.SIGKILL)
        while psutil.Process(holder.pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        with Lease(tmp_path).held():  # the holder is still a zombie
            assert len(list(tmp_path.iterdir())) == 1
    assert not list(tmp_path.iterdir())


def test_a_lease_from_another_machine_is_refused_while_it_is_renewed(tmp_path, elsewhere):
    with Lease(tmp_path).held(), pytest.raises(InputError, match="another run is using"), Lease(tmp_path).held():
        pass


@pytest.mark.parametrize(("age_s", "expiry_s"), [(0, 0.5), (1e6, 1e5)])
def test_a_lease_from_another_machine_expires_without_renewal(tmp_path, monkeypatch, age_s, expiry_s):
    monkeypatch.setattr(lease, "_EXPIRY_S", expiry_s)
    (old := tmp_path / ".lease-old").write_text(json.dumps({"held": True, "at": time.time() - age_s}))
    began = time.monotonic()
    with Lease(tmp_path).held():
        assert not old.exists()
        assert age_s or time.monotonic() - began >= expiry_s


def test_a_holder_that_was_taken_for_dead_writes_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_EVERY_S", 1e3)
    monkeypatch.setattr(lease, "_EXPIRY_S", 0)
    with (mine := Lease(tmp_path)).held():
        mine.check()
        next(tmp_path.iterdir()).unlink()
        with pytest.raises(RunError, match="has expired"):
            mine.check()
        assert not list(tmp_path.iterdir())


def test_a_renewal_that_lands_after_another_job_took_over_does_not_win_the_lease_back(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_EVERY_S", 1e3)
    monkeypatch.setattr(lease, "_EXPIRY_S", 0)
    with (mine := Lease(tmp_path)).held():
        (tmp_path / ".lease-successor").write_text(json.dumps({"held": True}))
        with pytest.raises(RunError, match="has expired"):
            mine.check()


def test_of_jobs_that_start_together_one_gets_the_folder(tmp_path, elsewhere):
    start, end, winners = threading.Barrier(4), threading.Barrier(4, timeout=60), []

    def contend():
        start.wait()
        with suppress(InputError), Lease(tmp_path).held():
            winners.append(1)
            return end.wait()
        return end.wait()

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert winners == [1]
