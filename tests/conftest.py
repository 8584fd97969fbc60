import gc
import os
import secrets
import shutil
import tempfile
from contextlib import ExitStack

import pytest
from hypothesis import settings

# Set before any library reads them: nothing here may report usage or join a cluster that it did not start.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    OMP_NUM_THREADS="1",  # tests run side by side, and a tiny model gains nothing from more
    RAY_AUTH_TOKEN=secrets.token_hex(16),
    RAY_ENABLE_AUTO_CONNECT="0",  # a test that forgets `local_ray` fails, instead of starting a stock Ray
    RAY_TMPDIR=tempfile.mkdtemp(prefix="ray"),  # short, because it holds Unix sockets
    RAY_USAGE_STATS_ENABLED="0",
    RAY_worker_niceness="0",  # by default Ray's workers yield to other processes, so another test could starve them
    VLLM_NO_USAGE_STATS="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
os.environ["TRACKIO_DIR"] = os.path.join(os.environ["RAY_TMPDIR"], "trackio")  # removed with that folder
os.environ.pop("RAY_ADDRESS", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="leave GPUs visible, for the engines and gpu-check's cases")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # most expected values are those of a CPU


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports torch and TRL, whose objects every later garbage collection would otherwise search."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker of pytest-xdist is left to run one of them alone at the end."""
    longest = ("test_quickstart.py", "test_jobs.py", "test_command.py", "test_sweep.py", "test_engine_contract.py")
    items.sort(key=lambda item: longest.index(item.path.name) if item.path.name in longest else len(longest))


def pytest_unconfigure():
    shutil.rmtree(os.environ["RAY_TMPDIR"], ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import save_model

    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """A tiny model that calls the tool `lookup`."""
    from tests.agents import save_agent

    return save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def _shared_ray():
    with ExitStack() as running:
        yield running


@pytest.fixture(scope="module")
def local_ray(_shared_ray):
    """A private Ray that stays up for later tests, which then use it whether they ask for it or not."""
    import ray

    from pipeline.cluster.connect import private_ray

    if not ray.is_initialized():
        _shared_ray.enter_context(private_ray(gpus=0))


@pytest.fixture(scope="module")
def no_ray(_shared_ray):
    """For a module whose tests start or join a Ray by themselves."""
    _shared_ray.close()


@pytest.fixture
def in_process(local_ray):
    """The generators and a single learner run in this process, which spares each run 20 seconds of imports."""
    from tests.in_process import models_in_this_process

    with models_in_this_process():
        yield


@pytest.fixture
def project(tmp_path, tiny_model, monkeypatch):
    """A working folder with config.yaml, train.jsonl and eval.jsonl."""
    from tests.projects import write_project

    monkeypatch.chdir(tmp_path)
    return write_project(tmp_path, tiny_model)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The variables that reach an S3 server with a bucket `bucket`. They are set in this process too."""
    from tests.clusters import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as variables:
        yield variables
