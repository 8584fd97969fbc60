"""Real Ray clusters and a real S3 server on loopback, driven by Ray's own commands."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.commands import GUARD, is_alive, titled

RAY = str(Path(sys.executable).with_name("ray"))
LIMIT_S = 900
S3_KEYS = {"AWS_ACCESS_KEY_ID": "for-this-test", "AWS_SECRET_ACCESS_KEY": "storage-secret-of-this-test"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def require(condition, advice):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)


def wait_until(condition, explain=str, limit_s=LIMIT_S):
    began = time.monotonic()
    while not (found := condition()):
        assert time.monotonic() - began < limit_s, explain()
        time.sleep(0.3)
    return found


def kill_tree(root):
    family = [root]
    with suppress(psutil.Error):
        family += root.children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(family, timeout=5)


class Cluster:
    """It has token authentication, sends no usage report and asks no cloud where it is."""

    def __init__(self, folder, temporary):
        self.folder, self.temporary, self.nodes = folder, temporary, []
        self.address, self.dashboard = f"127.0.0.2:{free_port()}", free_port()
        for name in ("home", ".watch", "private"):  # only the head can see what is in the last
            (folder / name).mkdir()
        (folder / "home/ray_bootstrap_config.yaml").write_text("{}")  # with this, Ray skips its cloud look-up
        (folder / ".watch/sitecustomize.py").write_text(GUARD)
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "OMP_"))}
        self.environment.pop("CUDA_VISIBLE_DEVICES")  # it would cap the pretend GPUs
        self.environment |= {
            "HOME": str(folder / "home"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(folder / ".watch"),
            "RAY_TMPDIR": temporary,
            "TMPDIR": temporary,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{self.dashboard}/nowhere",
            "RAY_JOB_STOP_WAIT_TIME_S": "120",
            "AWS_EC2_METADATA_DISABLED": "true",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def start_head(self, *options, **variables):
        ports = [f"--port={self.address.rpartition(':')[2]}", f"--dashboard-port={self.dashboard}"]
        ports.append(f"--ray-client-server-port={free_port()}")
        head = self._start(["--head", "--num-cpus=0", *ports, *options], variables)
        wait_until(self._joined, self._log)
        (agent,) = (int(word.partition("=")[2]) for word in head.args if word.startswith("--dashboard-agent"))
        wait_until(lambda: agent in [each.laddr.port for each in psutil.net_connections("tcp")], self._log)

    def add_node(self, *options, apart=False):
        """A node that is `apart` has an empty `private` folder and temporary folder of its own."""
        hide = f'mount -t tmpfs none {self.folder}/private && mount -t tmpfs none {self.temporary} && exec "$@"'
        as_root = [] if os.getuid() == 0 else ["--map-root-user"]
        prefix = ["unshare", *as_root, "--mount", "sh", "-c", hide, "sh"] if apart else []
        before = len(self.listed("nodes"))
        node = self._start(
            [f"--address={self.address}", "--num-cpus=2", *options], {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}, prefix
        )
        wait_until(lambda: len(self._joined()) > before, self._log)
        return node

    def api(self, path):
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.dashboard}{path}", headers=headers)
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)

    def listed(self, kind, name=None):
        only = f"&filter_keys=name&filter_predicates=%3D&filter_values={name}" if name else ""
        return self.api(f"/api/v0/{kind}?detail=1&limit=1000{only}")["data"]["result"]["result"]

    def ray_job(self, *arguments, folder=None):
        environment = self.environment | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self.dashboard}"}
        result = subprocess.run([RAY, "job", *arguments], cwd=folder, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    def submit(self, folder, *arguments, options=(), module="pipeline"):
        name = f"job-{secrets.token_hex(4)}"
        command = ["--working-dir", ".", "--", "python", "-m", module, *map(str, arguments)]
        self.ray_job("submit", "--no-wait", f"--submission-id={name}", *options, *command, folder=folder)
        return PreparedRun(self, name)

    def processes(self, title):
        return [process for node in self.nodes if is_alive(node) for process in titled(node, title)]

    def node_of(self, process):
        return next(node for node in self.nodes if node in process.parents())

    def _start(self, options, variables, prefix=()):
        """Each node has a loopback address of its own. Ray would replace 127.0.0.1 with the machine's."""
        options = [
            *options,
            f"--node-ip-address=127.0.0.{len(self.nodes) + 2}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        options += [f"--dashboard-agent-listen-port={free_port()}", "--object-store-memory=200000000"]
        with (self.folder / "ray.log").open("a") as log:
            command = [*prefix, RAY, "start", "--block", "--disable-usage-stats", *options]
            node = psutil.Popen(
                command, env=self.environment | variables, stdout=log, stderr=log, start_new_session=True
            )
        self.nodes.append(node)
        return node

    def _joined(self):
        assert self.nodes[-1].poll() is None, self._log()
        with suppress(OSError, KeyError):
            return self.listed("nodes")
        return []

    def _log(self):
        return (self.folder / "ray.log").read_text()[-1500:]


class PreparedRun:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    @property
    def details(self):
        return self.cluster.api(f"/api/jobs/{self.name}")

    @property
    def log(self):
        return self.cluster.api(f"/api/jobs/{self.name}/logs")["logs"]

    @property
    def has_ended(self):
        return self.details["status"] in ("SUCCEEDED", "FAILED", "STOPPED")

    def ends(self, status):
        wait_until(lambda: self.has_ended, lambda: self.log)
        assert self.details["status"] == status, self.log
        return self.log

    def reaches(self, condition):
        wait_until(lambda: condition() or self.has_ended, lambda: self.log)
        assert condition(), self.log


@contextmanager
def ray_cluster(folder):
    # With several nodes, Ray listens on every interface.
    require(
        {name for name, link in psutil.net_if_stats().items() if link.isup} == {"lo"}, "run it by make test-cluster"
    )
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as temporary:  # short, for Unix sockets
        cluster = Cluster(folder, temporary)
        try:
            yield cluster
        finally:
            for node in cluster.nodes:
                kill_tree(node)
            for process in psutil.process_iter():  # those that outlived their parent
                with suppress(psutil.Error):
                    if process.environ().get("RAY_AUTH_TOKEN") == cluster.environment["RAY_AUTH_TOKEN"]:
                        process.kill()
    contacted = folder / ".watch/contacted"
    assert not contacted.exists(), contacted.read_text()


@contextmanager
def s3_server(folder):
    """SeaweedFS, with a bucket `bucket`. Gives the variables that reach it."""
    from pyarrow.fs import S3FileSystem

    require(weed := shutil.which("weed"), "put SeaweedFS's program weed on PATH")
    key, secret = S3_KEYS.values()
    identity = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = [weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
    command += ["-volume.max=50", *(f"-{name}={port}" for name, port in ports.items())]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    with (folder / "weed.log").open("w") as log:
        server = psutil.Popen(command, cwd=folder, stdout=log, stderr=log)

    def is_ready():
        assert server.poll() is None, (folder / "weed.log").read_text()
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            client = S3FileSystem(
                access_key=key, secret_key=secret, region="us-east-1", endpoint_override=url, allow_bucket_creation=True
            )
            client.create_dir("bucket")
            with client.open_output_stream("bucket/ready") as stream:
                return stream.write(b"yes")

    try:
        wait_until(is_ready)
        variables = S3_KEYS | {"AWS_ENDPOINT_URL": url, "AWS_REGION": "us-east-1", "AWS_DEFAULT_REGION": "us-east-1"}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            yield variables
    finally:
        kill_tree(server)
