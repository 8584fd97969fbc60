from functools import partial

import torch

from actors.model.tensor_files import open_pickles, open_safetensors, write_safetensors
from actors.runtime import storage
from tests.stored_runs import gcs_server


def test_an_upload_by_torch_is_tried_again_after_an_outage(monkeypatch):
    write, outages = storage._Upload.write, [OSError("the connection was reset")]

    def unsteady(upload, data):
        if len(data) > 1000 and outages:
            raise outages.pop()
        return write(upload, data)

    monkeypatch.setattr(storage._Upload, "write", unsteady)
    monkeypatch.setattr(storage, "_LONG_PAUSES_S", (0,))
    with gcs_server() as new_uri:
        file = storage.locate(new_uri()) / "optimizer.pt"
        storage.write_with(file, partial(torch.save, torch.arange(1000)))
        assert torch.equal(storage.read_with(file, torch.load), torch.arange(1000))
    assert not outages


def test_tensors_are_read_from_an_object_store_by_their_place():
    tensors = {"a": torch.arange(50_000), "b": torch.arange(6.0).view(2, 3)}
    with gcs_server() as new_uri:
        folder = storage.locate(new_uri())
        storage.write_with(folder / "one.pt", partial(torch.save, tensors))
        storage.write_with(folder / "one.safetensors", partial(write_safetensors, tensors))
        for stored in (*open_pickles([folder / "one.pt"]), open_safetensors([folder / "one.safetensors"])):
            torch.testing.assert_close({name: lazy.read() for name, lazy in stored.items()}, tensors)
