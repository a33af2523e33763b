"""Prints the demo's progress, as a live line on a terminal and as plain lines in a log."""

import time
from collections.abc import Callable

from rich.console import Console
from rich.text import Text

from slicewise.local.errors import ClusterError

_POLL_SECONDS = 0.5
_LOG_SECONDS = 5


def expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ClusterError(otherwise)


class Narrator:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, soft_wrap=True)

    def chapter(self, title: str) -> None:
        self._console.print(f"\n{title}", style="bold")

    def note(self, text: str) -> None:
        self._console.print(f"  {text}", style="dim")

    def success(self, text: str) -> None:
        self._console.print(Text.assemble(("  ok ", "green"), text))

    def wait(self, goal: str, check: Callable[[], tuple[bool, str]], seconds: float = 180) -> None:
        """Polls `check`, which returns whether the goal is reached and a line about the current state."""
        started = logged = time.monotonic()
        with self._console.status("") as line:
            while True:
                is_reached, state = check()
                if is_reached:
                    return
                now = time.monotonic()
                if now - started > seconds:
                    raise ClusterError(f"waited {seconds:.0f} s for {goal}, but: {state}")
                line.update(Text(f"{now - started:3.0f} s  {state}"))
                if not self._console.is_terminal and now - logged > _LOG_SECONDS:
                    self.note(state)
                    logged = now
                time.sleep(_POLL_SECONDS)
