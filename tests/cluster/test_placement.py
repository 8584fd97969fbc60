"""Pretend GPUs, two jobs on one cluster, and Ray's autoscaler."""

import json

import pytest

from tests.clusters import ray_cluster, wait_until
from tests.projects import read_lines, write_lines, write_project

pytestmark = [pytest.mark.cluster, pytest.mark.long]

HELD = """
import pathlib, time

def letters(completions, gate):
    while pathlib.Path(gate).exists():
        pathlib.Path(gate + ".reached").touch()
        time.sleep(0.2)
    return [len(str(completion)) for completion in completions]
"""

# Ray's pretend cloud, with a quota for each node type. It notes each type that it is asked for.
CLOUD = """
import json, pathlib
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        here, kind = pathlib.Path(__file__).parent, tags["ray-user-node-type"]
        (here / f"asked-for-{kind}").touch()
        quota = json.loads((here / "quota.json").read_text()).get(kind, 99)
        room = quota - len(self.non_terminated_nodes({"ray-user-node-type": kind}))
        if room <= 0:
            raise RuntimeError("VcpuLimitExceeded")
        return super().create_node_with_resources_and_labels(node_config, tags, min(count, room), resources, labels)
"""


def set_quota(cluster, **nodes):
    (cluster.folder / ".watch/quota.new").write_text(json.dumps(nodes))
    (cluster.folder / ".watch/quota.new").replace(cluster.folder / ".watch/quota.json")


def start_autoscaler(cluster, kinds, idle_minutes, **quota):
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

    (cluster.folder / ".watch/cloud.py").write_text(CLOUD)
    set_quota(cluster, **quota)
    provider = {
        "type": "external",
        "module": "cloud.Provider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
    }
    provider |= {"disable_launch_config_check": True, "launch_multiple": True, "gcs_address": cluster.address}
    types = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
    for name, kind in kinds.items():
        types[name] = kind | {"resources": kind["resources"] | {"object_store_memory": 10**8}, "node_config": {}}
    config = {"cluster_name": "test", "max_workers": 3, "idle_timeout_minutes": idle_minutes, "provider": provider}
    config |= {"available_node_types": types, "head_node_type": "ray.head.default", "auth": {}}
    config |= {"file_mounts": {}, "cluster_synced_files": [], "file_mounts_sync_continuously": False}
    for commands in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"):
        config[f"{commands}_commands"] = []
    (cluster.folder / "autoscaling.json").write_text(json.dumps(config))
    ids = dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID)
    settings = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    cluster.start_head(f"--autoscaling-config={cluster.folder / 'autoscaling.json'}", **ids, **settings)


def test_roles_get_their_own_nodes_and_a_second_job_waits_for_the_gpus(tmp_path, tiny_model):
    gate = tmp_path / "gate"
    gate.touch()
    with ray_cluster(tmp_path) as cluster:
        cluster.start_head()
        cluster.add_node("--num-gpus=1", '--resources={"accelerator_type:L4": 1}', "--labels=name=small")
        cluster.add_node("--num-gpus=2", '--resources={"accelerator_type:H100": 1}', "--labels=name=big")
        cluster.add_node("--labels=name=cpu,ray-grpo/role=rewards,ray.io/market-type=spot")
        folder = tmp_path / "private"
        sections = {
            "rewards": [{"fn": "held.py:letters", "timeout_s": 900, "args": {"gate": str(gate)}}],
            "generators": {"accelerator_type": "L4"},
            "learners": {"count": 2, "strategy": "fsdp", "labels": {"name": "in(big,bigger)"}},
        }
        write_project(folder, tiny_model, **sections)
        (folder / "held.py").write_text(HELD)

        def train(name, *overrides):
            return cluster.submit(folder, "train", "config.yaml", f"output_dir={tmp_path / name}", *overrides)

        first = train("first")
        first.reaches(gate.with_suffix(".reached").exists)
        names = {node["node_id"]: node["labels"].get("name") for node in cluster.listed("nodes")}
        where = {}
        for actor in cluster.listed("actors"):
            if actor["state"] == "ALIVE":
                where.setdefault(actor["class_name"], []).append((names[actor["node_id"]], actor["required_resources"]))
        assert {node for node, _ in where["RewardWorker"]} == {"cpu"}
        assert [(node, needs["GPU"]) for node, needs in where["Generator"]] == [("small", 1)]
        assert [node for node, _ in where["RayTrainWorker"]] == ["big", "big"]

        too_big, relative = train("never", "generators.count=2"), cluster.submit(folder, "train", "config.yaml")
        assert "needs 4 GPUs" in too_big.ends("FAILED")
        assert "output_dir is inside Ray's temporary copy" in relative.ends("FAILED")
        second = train("second", "learners.count=1")
        second.reaches(lambda: "Waiting for the cluster to provide generators: 1 x (1 GPU" in second.log)
        gate.unlink()
        assert "a GPU that torch cannot use" in first.ends("SUCCEEDED")
        second.ends("SUCCEEDED")

    sharded, single = (read_lines(tmp_path / name / "metrics.jsonl")[1:] for name in ("first", "second"))
    assert [line["grad_norm"] for line in sharded] == pytest.approx([line["grad_norm"] for line in single], rel=1e-3)
    assert [line["staleness"] for line in sharded] == [0, 1, 1, 1]


def test_a_slow_reward_brings_up_cpu_nodes_and_they_leave_again(tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    with ray_cluster(tmp_path) as cluster:
        start_autoscaler(cluster, {"cpu": {"resources": {"CPU": 1}, "max_workers": 3}}, idle_minutes=0.05)

        folder, last = tmp_path / "private", tmp_path / "last"
        last.touch()
        (folder / "held.py").write_text(HELD + "def wait(completions, gate):\n    return letters(completions, gate[0])")
        rows = [{"prompt": str(n), "completion": "a", "gate": str(gate if n else last)} for n in range(12)]
        write_lines(folder / "rows.jsonl", rows)
        pool = {"min_workers": 1, "cpus_per_worker": 1, "idle_timeout_s": 1}
        config = {"model": "unused", "data": {"train": "rows.jsonl"}, "reward_pool": pool}
        (folder / "config.yaml").write_text(
            json.dumps(config | {"rewards": [{"fn": "held.py:wait", "timeout_s": 900}]})
        )

        def workers():
            return sum(node["state"] == "ALIVE" for node in cluster.listed("nodes")) - 1

        assert "does not fit" in cluster.submit(
            folder, "score", "config.yaml", "rows.jsonl", "reward_pool.min_workers=4"
        ).ends("FAILED")
        assert workers() == 0
        job = cluster.submit(folder, "score", "config.yaml", "rows.jsonl")
        job.reaches(lambda: workers() == 3)
        gate.unlink()
        job.reaches(lambda: workers() == 1)  # while the job still runs
        last.unlink()
        log = job.ends("SUCCEEDED")
        assert ("Waiting for the autoscaler" in log, log.count('"reward": 1.0')) == (True, 12), log
        wait_until(lambda: workers() == 0)


def test_a_new_account_asks_for_all_nodes_at_once_and_never_waits_for_ever(tmp_path, tiny_model):
    kinds = {
        "gpu": {"resources": {"CPU": 2, "GPU": 1, "accelerator_type:L4": 1}, "max_workers": 2},
        "rewards": {"resources": {"CPU": 2}, "labels": {"ray-grpo/role": "rewards"}, "max_workers": 1},
    }
    with ray_cluster(tmp_path) as cluster:
        start_autoscaler(cluster, kinds, idle_minutes=10, gpu=0, rewards=0)
        folder = write_project(tmp_path / "private", tiny_model, generators={"count": 1}, learners={"count": 1})
        write_lines(folder / "rows.jsonl", [{"question": "1 plus 1?", "answer": "2", "completion": "2"}])

        def pending_learners():
            return [group for group in cluster.listed("placement_groups") if group["state"] == "PENDING"]

        options = [f"output_dir={tmp_path / 'run'}", "coordinator.resources_timeout_s=60"]
        job = cluster.submit(folder, "train", "config.yaml", *options)
        job.reaches(lambda: len(list(tmp_path.glob(".watch/asked-for-*"))) == 2 and pending_learners())
        set_quota(cluster, gpu=1, rewards=0)
        log = job.ends("FAILED")
        assert ("so the run has given back what it held" in log, "cloud account's quota" in log) == (True, True), log
        assert not pending_learners()

        wait_until(lambda: sum(node["state"] == "ALIVE" for node in cluster.listed("nodes")) == 2)
        job = cluster.submit(folder, "score", "config.yaml", "rows.jsonl", "coordinator.resources_timeout_s=20")
        assert "so they now run on any node" in job.ends("SUCCEEDED")
