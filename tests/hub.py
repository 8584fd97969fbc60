"""Models by Hub id without a network: the Hub's own cache, filled by hand and read offline."""

import hashlib
import shutil

from huggingface_hub import constants


class OfflineHub:
    def __init__(self, cache, monkeypatch):
        self._cache, self._commits = cache, 0
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def push(self, name, folder, branch="main"):
        """Returns the new commit."""
        self._commits += 1
        commit = hashlib.sha1(f"{name} {self._commits}".encode()).hexdigest()
        repository = self._cache / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        # Online, the Hub answers that a file does not exist. Offline, only these marks do.
        (absent := repository / ".no_exist" / commit).mkdir(parents=True)
        for file in {"config.json", "tokenizer_config.json"} - {file.name for file in folder.iterdir()}:
            (absent / file).touch()
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
        return commit
