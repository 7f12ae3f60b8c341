"""Send the requests of a forked child through a new process, because obstore's threads do not survive a fork."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from feedline.storage.remote.client_options import include_secrets
from feedline.storage.remote.client_requests import send_request
from feedline.storage.remote.errors import RemoteError

# The package's `__init__` is not run, because it imports torch, which takes seconds and hundreds of megabytes.
_SERVER_SCRIPT = f"""
import importlib.util, sys
sys.modules["feedline"] = importlib.util.module_from_spec(importlib.util.find_spec("feedline"))
importlib.import_module("{__name__}").run_server()
"""


class _RequestServer:
    """The server has a thread for each connection, and exits when its standard input, a socket, is closed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._control_socket: socket.socket | None = None
        self._idle_connections: list[Connection] = []

    def _open_connection(self) -> Connection:
        with self._lock:
            if self._idle_connections:
                return self._idle_connections.pop()
            if self._control_socket is None:
                self._control_socket, server_socket = socket.socketpair()
                with server_socket:
                    command = [sys.executable, "-P", "-c", _SERVER_SCRIPT]
                    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
                    self._process = subprocess.Popen(command, stdin=server_socket.fileno(), env=environment)
            connection, server_connection = multiprocessing.Pipe()
            with server_connection:
                socket.send_fds(self._control_socket, [b"\0"], [server_connection.fileno()])
            return connection

    def forward_request(self, *arguments: Any) -> Any:
        try:
            with include_secrets():
                message = pickle.dumps(arguments)
        except (pickle.PicklingError, AttributeError, TypeError):
            raise TypeError("a forked process needs storage_options whose values can be pickled") from None
        try:
            connection = self._open_connection()
            connection.send_bytes(message)
            result = connection.recv()
            if result is memoryview:
                result = memoryview(connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise RemoteError("the process that sends a forked process's requests to object storage exited") from None
        self._idle_connections.append(connection)
        if isinstance(result, Exception):
            raise result
        return result

    def close_socket(self) -> None:
        if self._control_socket is not None:
            self._control_socket.close()


def _serve_connection(connection: Connection) -> None:
    with connection, contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = connection.recv_bytes()
            try:
                result = send_request(*pickle.loads(message))
            except Exception as error:
                result = error
            connection.send(memoryview if isinstance(result, memoryview) else result)
            if isinstance(result, memoryview):
                connection.send_bytes(result)


def run_server() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group
    control_socket = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control_socket, 1, 1)[1]:
        threading.Thread(target=_serve_connection, args=(Connection(descriptors[0]),), daemon=True).start()
    os._exit(0)


def _reset_after_fork() -> None:
    global _server
    if _server is not None:
        _server.close_socket()
    _server = _RequestServer() if _server is not None or "obstore" in sys.modules else None


def is_forwarding_requests() -> bool:
    return _server is not None


def run_request(*arguments: Any) -> Any:
    """Call `send_request` in a process where obstore works."""
    return (send_request if _server is None else _server.forward_request)(*arguments)


# A child that is first to import this module cannot know whether its parent used obstore before the fork.
_server = _RequestServer() if "obstore" in sys.modules and multiprocessing.parent_process() else None
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
