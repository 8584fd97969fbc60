import json
import os
import subprocess
import sys

from tests.tiny import make_tokenizer

OWN_CODE = """
from transformers import PreTrainedTokenizerFast
from .marks import MARK

class Marking(PreTrainedTokenizerFast):
    def decode(self, *args, **kwargs):
        return MARK + super().decode(*args, **kwargs)
"""
DRIVER = """
from transformers import AutoTokenizer
from actors.model.tokenizer import pickle_tokenizer
open("pickled", "wb").write(pickle_tokenizer(AutoTokenizer.from_pretrained("model", trust_remote_code=True)))
"""
ACTOR = """
from actors.model.tokenizer import unpickle_tokenizer
tokenizer = unpickle_tokenizer(open("pickled", "rb").read())
print(tokenizer.decode(tokenizer.encode("one", add_special_tokens=False)))
tokenizer.save_pretrained("saved")
"""


def test_a_tokenizer_with_its_own_code_works_on_a_node_that_has_never_seen_that_code(tmp_path):
    def on_node(name, script):
        environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / name)}
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)

    model = tmp_path / "model"
    make_tokenizer().save_pretrained(model)
    (model / "marking.py").write_text(OWN_CODE)
    (model / "marks.py").write_text("MARK = '> '")
    config = json.loads((model / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Marking", "auto_map": {"AutoTokenizer": [None, "marking.Marking"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))

    on_node("head", DRIVER)
    assert on_node("worker", ACTOR) == "> one\n"
    assert (tmp_path / "saved/marking.py").read_text() == OWN_CODE
