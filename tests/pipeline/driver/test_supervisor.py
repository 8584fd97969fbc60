import signal

import pytest

from actors.errors import StoppedError
from pipeline.driver.supervisor import stop_requests


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_the_first_ctrl_c_asks_for_a_stop_and_the_second_interrupts():
    with stop_requests() as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, StoppedError)])
def test_a_stop_ends_as_its_signal_would_have(number, raised):
    with pytest.raises(raised, match="Step 3 is saved"), stop_requests():
        signal.raise_signal(number)
        raise StoppedError("Step 3 is saved.")
