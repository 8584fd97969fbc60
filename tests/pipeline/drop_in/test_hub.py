"""`push_to_hub` learns at the start whether it will work. The Hub is a mock on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import HfApi, constants

from pipeline import FastLanguageModel, GRPOConfig, GRPOTrainer


class Hub(BaseHTTPRequestHandler):
    """It has one public repository, `me/model`, which only the token `writes` may change."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(409, {"url": f"{constants.ENDPOINT}/me/model"}, needs_token=True)

    def do_GET(self):
        self._answer(200, {"id": "me/model"}, needs_token=self.path.endswith("/auth-check/write"))

    def _answer(self, status, body, needs_token):
        refusals = {"Bearer expired": 401, "Bearer reads": 403} if needs_token else {}
        self.send_response(refusals.get(self.headers["Authorization"], status))
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield
        server.shutdown()


def trainer(model, folder, **options):
    args = GRPOConfig(folder, **{"push_to_hub": True, "hub_model_id": "me/model"} | options)
    return GRPOTrainer(model, lambda completions: [], args, [{"prompt": "one"}])


@pytest.mark.parametrize(("token", "status"), [("expired", 401), ("reads", 403)])
def test_a_token_that_cannot_write_is_refused_before_training(tiny_model, tmp_path, token, status):
    with pytest.raises(ValueError, match=rf"cannot write to me/model.*{status}.*hf auth login"):
        trainer(tiny_model, tmp_path, hub_token=token)


def test_a_good_token_passes_and_is_checked_again_when_training_starts(tiny_model, tmp_path):
    made = trainer(tiny_model, tmp_path, hub_token="writes")
    made.args.hub_token = "expired"
    with pytest.raises(ValueError, match="cannot write"):
        made.train()
    assert not list(tmp_path.iterdir())


def test_a_merged_model_is_pushed_with_its_tokenizer_and_a_card(tiny_model, monkeypatch):
    def upload_folder(api, repo_id, folder_path, **options):
        return api.token, repo_id, {file.name for file in folder_path.iterdir()}

    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    model, tokenizer = FastLanguageModel.from_pretrained(tiny_model, load_in_4bit=False)
    model = FastLanguageModel.get_peft_model(model)
    with pytest.raises(ValueError, match="cannot write"):
        model.push_to_hub_merged("me/model", tokenizer, token="reads")
    token, repo, files = model.push_to_hub_merged("me/model", tokenizer, save_method="merged_16bit", token="writes")
    assert (token, repo) == ("writes", "me/model")
    assert {"model.safetensors", "config.json", "tokenizer.json", "README.md"} <= files
