import contextvars
import logging

from pipeline.monitor.notices import WarningsFile, each_notice_once, notices, trial_label
from pipeline.run_folder.readers import read_warnings

log = logging.getLogger("grpo")


def test_a_repeated_notice_is_printed_once_but_kept_by_every_run_and_a_runs_own_always_show(tmp_path, capsys):
    shown = set()
    for run in (tmp_path / "first", tmp_path / "second"):
        with notices(shown), each_notice_once():
            log.warning("about the config")
            log.warning("about the config")
            warnings = WarningsFile(run, first_step=0)
            with warnings.listening():
                log.info("step 1")
            warnings.save()
        assert [entry.text for entry in read_warnings(run)] == ["about the config"]
    assert capsys.readouterr().err.splitlines() == ["warning: about the config", "step 1", "step 1"]


def test_a_trials_notice_has_its_name_unless_it_concerns_every_trial(capsys):
    def trial():
        trial_label.set("trial-001")
        log.info("%d%% done", 100)
        with each_notice_once():
            log.info("about the config")

    with notices():
        contextvars.copy_context().run(trial)
    assert capsys.readouterr().err.splitlines() == ["trial-001: 100% done", "about the config"]
