import os

import pytest

from actors.errors import RunError
from actors.learning.commands import Assign
from actors.learning.config import LearnerOptions, LearnerSpec
from actors.learning.worker import LearnerWorker
from actors.model.loading import ModelSource
from actors.runtime.driver_files import DriverFiles
from actors.runtime.storage import RemotePath


def test_a_learner_has_the_drivers_credentials_before_it_first_uses_the_storage(tmp_path, monkeypatch):
    def refuse(path, data):
        raise PermissionError(f"asked in {os.environ['AWS_REGION']}")

    monkeypatch.setenv("AWS_REGION", "the-nodes-region")
    monkeypatch.setattr(RemotePath, "write_bytes", refuse)
    source = ModelSource("model", driver_files=DriverFiles(secrets={"AWS_REGION": "the-drivers-region"}))
    spec = LearnerSpec(source, None, LearnerOptions(), 1, tmp_path)
    with pytest.raises(RunError, match="asked in the-drivers-region"):
        LearnerWorker(0, tmp_path, print).carry_out(Assign(spec, b"", RemotePath("s3://bucket/run")))
