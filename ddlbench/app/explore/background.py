"""Work that must not hold up the kernel."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

#: After a call, the pause is long enough to keep the work within this share of one core.
_MOST_LOAD = 0.1
_LONGEST_PAUSE_SECONDS = 15


class Refresher:
    """Calls `work` on a thread, every `seconds` and whenever it is asked, while it is active.

    Requests that arrive during a call become one request. An error goes to `on_error`, and the
    calls go on, because most errors pass. `on_rest` is called on that thread when they cease.
    """

    def __init__(
        self,
        work: Callable[[], None],
        on_error: Callable[[Exception], None],
        seconds: float,
        on_rest: Callable[[], None] = lambda: None,
    ) -> None:
        self._work = work
        self._on_error = on_error
        self._seconds = seconds
        self._on_rest = on_rest
        self._is_active = False
        self._is_closed = False
        self._is_asked = threading.Event()
        threading.Thread(target=self._serve, daemon=True).start()

    def ask(self, *_: object) -> None:
        self._is_asked.set()

    def set_active(self, is_active: bool) -> None:
        self._is_active = is_active
        self.ask()

    def close(self) -> None:
        self._is_closed = True
        self.ask()

    def _serve(self) -> None:
        pause: float | None = None
        while not self._is_closed:
            self._is_asked.wait(pause)
            self._is_asked.clear()
            if self._is_active and not self._is_closed:
                pause = self._call()
            else:
                pause = None
                self._on_rest()
        self._on_rest()

    def _call(self) -> float:
        """Returns the pause before the next call."""
        began = time.thread_time()
        try:
            self._work()
        except Exception as error:
            with suppress(OSError):
                self._on_error(error)
        pause = (time.thread_time() - began) / _MOST_LOAD
        return max(self._seconds, min(pause, _LONGEST_PAUSE_SECONDS))
