import shutil
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import ray

from actors.errors import RunError
from actors.runtime.compiler import check_compiler


@pytest.fixture(autouse=True)
def gpu_actor(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [0])
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "10.0.0.7")
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__spec__=ModuleSpec("triton", None)))
    monkeypatch.delenv("CC", raising=False)


def test_a_node_needs_a_compiler_only_for_a_gpu_actor(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RunError, match=r"10\.0\.0\.7 .* neither gcc nor clang"):
        check_compiler()
    monkeypatch.setattr(ray, "get_gpu_ids", list)
    check_compiler()


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_node_needs_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(RunError, match=r"Python\.h: No such file.*python3-dev"):
        check_compiler()
    (tmp_path / "Python.h").write_text("#include <stdlib.h>\n")
    check_compiler()
