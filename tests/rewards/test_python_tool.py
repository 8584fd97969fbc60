import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from ray import cloudpickle

from actors.scoring.loading import library
from rewards.tools import python, python_tool

NOTHING = "The code ran and printed nothing."


@pytest.fixture(autouse=True)
def _needs_bubblewrap():
    if shutil.which("bwrap") is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("bubblewrap is not installed: apt install bubblewrap")


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("print(6 * 7)", "42"),
        ("import math\nprint('10! is')\nmath.factorial(10)", "10! is\n3628800"),
        ("print(1, end='')\n'two'", "1\n'two'"),
        ("import sys\nprint(1)\nprint(2, file=sys.stderr)\nprint(3)", "1\n2\n3"),
        ("if __name__ == '__main__':\n    print('é\\ud800')", "é\\ud800"),
        ("import threading\nthreading.Timer(0.1, print, ['late']).start()", "late"),
        ("print(1)\nexit()\nprint(2)", "1"),
        ("x = 1", NOTHING),
        ("", NOTHING),
        ("exit(3)", "Line 1: exit(3)\nSystemExit: 3"),
        ("input()", "Line 1: input()\nEOFError: EOF when reading a line"),
        ("print(1)\nimport os\nos._exit(1)", "1\nThe Python process crashed."),
    ],
)
def test_the_result_is_what_a_notebook_would_show(code, result):
    assert python(code) == result


def test_an_error_shows_the_codes_own_lines_and_no_librarys():
    result = python("import json\ndef read():\n    return json.loads('x')\nprint('before')\nread()")
    assert result.splitlines() == [
        "before",
        "Line 5: read()",
        "Line 3: return json.loads('x')",
        "json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)",
    ]


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("1 +", "SyntaxError"),
        ("'\ud800'", "UnicodeEncodeError"),
        ("\0", "null bytes"),
        ("def f():\n    f()\nf()", "RecursionError"),
        ("bytearray(200 << 20)", "MemoryError"),
        ("kept = []\nwhile True:\n    kept.append([0] * 100)", "MemoryError"),
        ("while True:\n    print('x' * 9999)", "File too large"),
    ],
)
def test_bad_code_is_a_result_that_ends_with_the_error(code, error):
    assert error in python_tool(memory_mb=128, output_mb=1)(code).splitlines()[-1]


@pytest.mark.parametrize("hang", ["while True: pass", "import time; time.sleep(99)"])
def test_a_time_out_is_a_result_with_what_was_printed_before(hang):
    result = python_tool(total_time_s=0.3)(f"print('so far', end='')\n{hang}")
    assert result == "so far\nTimeoutError: the code was stopped after 0.3 s."


def test_a_long_result_loses_its_middle_and_says_so():
    short = python_tool(max_characters=100)
    assert short("print('x' * 100)") == "x" * 100
    result = short("print('start' + 'x' * 992 + 'end')")
    assert len(result) <= 100 and result.startswith("start") and result.endswith("end") and "1000 characters" in result


def test_each_call_starts_afresh():
    assert python("x = 1\nopen('kept', 'w').close()") == NOTHING
    assert python("import os\n'x' in globals(), os.path.exists('kept')") == "(False, False)"


def test_the_users_files_environment_and_network_are_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "secret")
    (tmp_path / "file").write_text("mine")
    read = f"open({str(tmp_path / 'file')!r}).read()"
    unsafe = python_tool(unsafe_no_sandbox=True)
    assert unsafe(read) == "'mine'" and "FileNotFoundError" in python(read)
    assert python("import os\n'MY_TOKEN' in os.environ") == "False"
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket\nsocket.create_connection({server.getsockname()}).close()"
        assert unsafe(connect) == NOTHING and "PermissionError" in python(connect)


def test_calls_run_side_by_side_and_leave_nothing_behind():
    me = psutil.Process()
    before = len(me.children()), me.num_fds()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(python, "1234")) == list("1234")
    python_tool(total_time_s=0.1)("while True: pass")
    assert (len(me.children()), me.num_fds()) == before


@pytest.mark.parametrize(
    ("script", "cause"), [("", "not on PATH"), ("echo 'bwrap: No permissions' >&2; exit 1", "No permissions")]
)
def test_a_broken_sandbox_stops_the_run_and_runs_nothing(script, cause, tmp_path, monkeypatch):
    python.check()
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match=rf"python tool.*{cause}.*apt install.*python_tool\(unsafe_no_sandbox=True"):
        python.check()
    with pytest.raises(RuntimeError, match=cause) as raised:
        python(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert raised.value.stops_the_run and not (tmp_path / "ran").exists()
    python_tool(unsafe_no_sandbox=True).check()


def test_code_that_is_not_text_is_the_models_error():
    with pytest.raises(TypeError, match="must be a string") as raised:
        python(["1"])
    assert not hasattr(raised.value, "stops_the_run")


@pytest.mark.parametrize(
    "options", [{"total_time_s": 0}, {"memory_mb": 1}, {"max_characters": 5}, {"unsafe_no_sandbox": "no"}, {"time": 1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        python_tool(**options)


def test_transformers_reads_its_schema():
    from transformers.utils import get_json_schema

    schema = get_json_schema(python_tool(total_time_s=1))["function"]
    assert (schema["name"], schema["parameters"]["required"]) == ("python", ["code"])
    assert schema["parameters"]["properties"]["code"]["type"] == "string"


def test_it_reaches_another_process_with_its_options_under_either_package_name():
    tools = [python, python_tool(max_characters=100), library().tools.python_tool(max_characters=200)]
    program = """
import pickle, sys
from actors.scoring.loading import library
library()
for tool in pickle.load(sys.stdin.buffer):
    tool.check()
    print(round(len(tool("'x' * 9999")), -1))
"""
    done = subprocess.run([sys.executable, "-c", program], input=cloudpickle.dumps(tools), capture_output=True)
    assert done.stdout.split() == [b"2000", b"100", b"200"], done.stderr
