import socket
import tempfile

from actors.runtime.scratch import scratch_folder


def test_a_node_removes_what_its_own_dead_processes_left_and_not_the_folders_of_another_node(tmp_path, monkeypatch):
    """Over NFS, another node's folder looks just like one whose owner is dead: it is not locked."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    unlocked = {}
    for node in ("node-1", "node-2"):
        monkeypatch.setattr(socket, "gethostname", lambda node=node: node)
        with scratch_folder() as unlocked[node]:
            pass
        unlocked[node].mkdir()
    with scratch_folder() as in_use, scratch_folder():
        assert (unlocked["node-1"].exists(), unlocked["node-2"].exists(), in_use.exists()) == (True, False, True)
