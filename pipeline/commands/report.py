"""`grpo report`: writes the report of a run or of a sweep again."""

import importlib

from actors.errors import InputError
from actors.runtime.storage import StoragePath, locate
from pipeline.commands.trained_run import find_run
from pipeline.report.run_report import write_report
from pipeline.report.selection import is_sweep


def report(name: str) -> StoragePath:
    try:
        place = locate(name)
        if is_sweep(place):
            # This is the one place where `pipeline` reaches up to `tune`, which alone can rank a sweep's trials.
            return importlib.import_module("tune.results.report").rewrite_report(place)
    except InputError:
        raise
    except (ValueError, OSError) as error:
        raise InputError(f"cannot write the report: {error}.") from None
    return write_report(find_run(name)[0])
