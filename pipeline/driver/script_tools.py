"""Calling the tools and environments that stay in the script's process. This is the driver's side of those calls."""

from concurrent.futures import Future

from actors.environments.calls import Outcome
from actors.environments.host import Host
from pipeline.config.schema import Config
from pipeline.driver.script_rewards import loop_thread
from pipeline.events import ScriptToolCall


class ScriptTools:
    """As in TRL, a plain call runs in the thread that called `train`, and async ones share the rewards' loop."""

    def __init__(self, config: Config) -> None:
        self._host = Host(config.tool_sources, loop_thread().loop) if config.tools_are_in_script else None
        self._before_training = config.tool_code[0].fn.before_training if self._host else None
        self._running: list[Future[Outcome]] = []

    def start(self, message: ScriptToolCall) -> None:
        assert self._host
        if message.answer.set_running_or_notify_cancel():
            if message.call.is_training and self._before_training:
                self._before_training()
            begun = self._host.start(message.call)
            self._running = [running for running in (*self._running, begun) if not running.done()]
            message.answer.set_result(begun)

    def close(self) -> None:
        for running in self._running:
            running.cancel()
        if self._host:
            self._host.close()
