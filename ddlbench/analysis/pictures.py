"""Static pictures of charts, drawn by vl-convert in a process of its own.

Its JavaScript engine reserves over 64 GiB of address space, and aborts the whole process where
`ulimit -v` forbids that. Pictures are therefore optional. This file is also the child's program.
"""

import base64
import contextlib
import json
import resource
import select
import subprocess
import sys
import threading
from typing import Any

_MOST_SECONDS = 300


class NoPicture(Exception):
    """A chart cannot be drawn here. The message says why."""


class Painter:
    """Starting the engine takes a second, so one child draws all the charts."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._is_broken = False
        self._lock = threading.Lock()

    def as_svg(self, chart: dict[str, Any]) -> bytes:
        # The text was measured in a font like Arial. A viewer's wider font would be cut off.
        as_wide_as_arial = b'<svg style="font-size-adjust: ch-width 0.556" '
        return self._draw({"chart": chart}).replace(b"<svg ", as_wide_as_arial, 1)

    def as_png(self, svg: bytes, scale: float = 1) -> bytes:
        return self._draw({"svg": svg.decode(), "scale": scale})

    def _draw(self, order: dict[str, Any]) -> bytes:
        request = json.dumps(order).encode() + b"\n"
        with self._lock:
            reply = b"" if self._is_broken else self._ask(request)
            if not reply.endswith(b"\n"):
                self._is_broken = True
                self.stop()
                raise NoPicture(_why_it_cannot_run())
        picture, error = json.loads(reply)
        if error:
            raise NoPicture(error)
        return base64.b64decode(picture)

    def stop(self) -> None:
        """Free the child's memory. The next chart starts another."""
        if child := self._child:
            self._child = None
            child.kill()
            with contextlib.suppress(BrokenPipeError):
                child.communicate()

    def _running_child(self) -> subprocess.Popen[bytes]:
        if self._child is None or self._child.poll() is not None:
            self._child = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        return self._child

    def _ask(self, request: bytes) -> bytes:
        try:
            child = self._running_child()
            requests, replies = child.stdin, child.stdout
            assert requests and replies
            requests.write(request)
            requests.flush()
            has_replied = select.select([replies], [], [], _MOST_SECONDS)[0]
            return replies.readline() if has_replied else b""
        except OSError:
            return b""
        except BaseException:
            self.stop()  # Otherwise this chart's picture would be taken for the next one's.
            raise


PAINTER = Painter()


def _why_it_cannot_run() -> str:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return "the chart renderer, vl-convert, does not run on this machine"
    return f"the chart renderer, vl-convert, does not run under `ulimit -v {limit // 1024}`"


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # An abort must not leave a core file.
    import vl_convert

    for line in sys.stdin.buffer:
        order = json.loads(line)
        reply: list[str | None]
        try:
            if "chart" in order:
                picture = vl_convert.vegalite_to_svg(order["chart"]).encode()
            else:
                picture = vl_convert.svg_to_png(order["svg"], scale=order["scale"])
            reply = [base64.b64encode(picture).decode(), None]
        except ValueError as error:
            reply = [None, " ".join(str(error).split())[:200]]
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
