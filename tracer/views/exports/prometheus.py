"""The metrics in Prometheus's format, and a server for them."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Metric, generate_latest, start_http_server
from prometheus_client.registry import Collector

from tracer.errors import LeaktopError
from tracer.model import Snapshot
from tracer.standing import Board
from tracer.views.exports.metrics import Metrics
from tracer.views.exports.standings import board_of

_LOOPBACK = "127.0.0.1"


class Exposition(Collector):
    """Does its work when it is scraped, not when new figures come."""

    def __init__(self, **labels: str) -> None:
        self.make_board: Callable[[], Board] = lambda: Board(())
        self._metrics = Metrics(**labels)
        self._lock = threading.Lock()
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            return self._metrics.of(self.make_board())

    def render(self, board: Board) -> bytes:
        self.make_board = lambda: board
        return generate_latest(self.registry)


def render(snapshot: Snapshot) -> bytes:
    return Exposition().render(board_of(snapshot))


class Server:
    def __init__(self, address: str) -> None:
        self.exposition = Exposition()
        host, port = parse_address(address)
        try:
            self._server, _ = start_http_server(port, host, self.exposition.registry)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            remedy = "Choose a free port, and an address of this host."
            raise LeaktopError(f"cannot listen on {host} port {port}: {cause}", remedy) from None
        self._server.handle_error = lambda *_: None  # type: ignore[method-assign]  # a client hung up

    @property
    def url(self) -> str:
        host, port = self._server.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def parse_address(address: str) -> tuple[str, int]:
    """Loopback unless a host is named."""
    match = re.fullmatch(r"(?:(?:\[([^\]]+)\]|([^:\[\]]*)):)?([0-9]{1,5})", str(address))
    if not match or int(match[3]) > 65535:
        raise LeaktopError(f"{address!r} is not [HOST:]PORT", "Try 9477, 192.0.2.7:9477 or [::1]:9477.")
    return match[1] or match[2] or _LOOPBACK, int(match[3])
