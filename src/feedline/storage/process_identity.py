"""Tell whether another process has exited, where that is certain."""

import contextlib
import os
import platform
import uuid
from pathlib import Path

import xxhash


def get_process_namespace() -> str:
    """Return 8 hex digits that processes share only if they share process IDs. Containers can share a host name."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        name = f"{platform.node()} {uuid.getnode()}"
    return xxhash.xxh32_hexdigest(os.fsencode(name))


def has_process_exited(namespace: str, pid: int) -> bool:
    if os.name != "posix" or namespace != get_process_namespace():
        return False
    with contextlib.suppress(OSError):
        if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z"):  # not yet reaped
            return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
