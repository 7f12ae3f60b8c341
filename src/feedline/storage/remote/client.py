"""Paths in object storage, and the requests on them, with bounded retries."""

import contextlib
import dataclasses
import itertools
import math
import os
import random
import re
import time
import urllib.parse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self, TypeVar

from feedline.storage.remote import client_requests as requests
from feedline.storage.remote.client_options import ClientConfig, StorageOptions, include_secrets, parse_url
from feedline.storage.remote.client_process import is_forwarding_requests, run_request
from feedline.storage.remote.client_requests import ObjectInfo, WriteCondition
from feedline.storage.remote.client_stores import DEFAULT_MAX_RETRIES, INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS
from feedline.storage.remote.errors import RangeNotSupportedError, RemoteError

__all__ = ["Location", "ObjectInfo", "RemotePath", "StorageOptions", "include_secrets", "is_url", "parse_location"]

# `Path` reduces "://" to ":/". A scheme of one letter is a Windows drive.
_SCHEME_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")
# Raises `ValueError` if the downloaded bytes are corrupt.
Verifier = Callable[[Any], object]
_Result = TypeVar("_Result")
_jitter_generator = random.SystemRandom()  # the global generator belongs to the user, and is equal on all ranks


@dataclasses.dataclass(frozen=True, repr=False)
class RemotePath:
    """An object or a prefix. It is not `os.PathLike`, so that it cannot be mistaken for a local path."""

    config: ClientConfig
    key: str

    @property
    def url(self) -> str:
        return f"{self.config.root_url}/{self.key}".rstrip("/")

    @property
    def identity(self) -> str:
        """Distinguishes equal URLs on different servers. It holds no credentials."""
        options = self.config.options
        return " ".join(filter(None, [self.url, self.config.endpoint, options.get("account_name")]))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, key=self.key.rpartition("/")[0])

    @property
    def is_writable(self) -> bool:
        return self.config.provider != "http"

    def __str__(self) -> str:
        return self.url

    def __repr__(self) -> str:
        return f"RemotePath({self.url!r})"

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.config, f"{self.key}/{name}".strip("/"))

    def _send(self, request: Callable[..., Any], *arguments: Any) -> Any:
        return run_request(self.config, request, self.key, *arguments)

    def retry_request(self, send: Callable[[], _Result], verify: Callable[[_Result], object] | None = None) -> _Result:
        """Call `send` until it neither fails transiently nor gives a result for which `verify` raises `ValueError`."""
        max_retries = self.config.options.get("max_retries", DEFAULT_MAX_RETRIES)
        rejected_result = None
        for attempt_index in itertools.count():
            retried_types: tuple[type[Exception], ...] = (ConnectionError, TimeoutError)
            try:
                result = send()
                # If two downloads agree, it is the object that is corrupt.
                retried_types, rejected_result = () if result == rejected_result else (ValueError,), result
                if verify is not None:
                    verify(result)
                break
            except retried_types as error:
                if attempt_index >= max_retries:
                    error.add_note(
                        f"{attempt_index + 1} attempts failed; storage_options['max_retries'] sets the limit"
                    )
                    raise
            backoff_seconds = min(INITIAL_BACKOFF_SECONDS * 2 ** min(attempt_index, 32), MAX_BACKOFF_SECONDS)
            time.sleep(backoff_seconds * _jitter_generator.uniform(0.5, 1))
        return result

    def read_versioned(self, verify: Verifier | None = None) -> tuple[bytes, ObjectInfo]:
        def download_object() -> tuple[bytes, ObjectInfo]:
            data, info = self._send(requests.get_object)
            return data, info

        return self.retry_request(download_object, lambda result: verify and verify(result[0]))

    def read_bytes(self, verify: Verifier | None = None) -> bytes:
        return self.read_versioned(verify)[0]

    def read_range(self, start: int, end: int, verify: Verifier | None = None) -> memoryview:
        def download_range() -> memoryview:
            try:
                data: memoryview = self._send(requests.get_range, start, end)
            except RangeNotSupportedError:
                data = self._send(requests.scan_to_range, start, end)
            if len(data) != end - start:
                raise RemoteError(f"{self} is truncated: expected at least {end} bytes, found {start + len(data)}")
            return data

        return self.retry_request(download_range, verify) if end > start else memoryview(b"")

    def stat(self) -> ObjectInfo:
        info: ObjectInfo = self.retry_request(lambda: self._send(requests.get_info))
        return info

    def exists(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    def list_objects(self, recursive: bool = True) -> list[ObjectInfo]:
        """Return the objects below this prefix, with keys relative to it."""
        if self.config.provider == "http":
            raise ValueError(f"{self} cannot be listed over HTTP; pass the URL of a store, or of each file")
        objects = self.retry_request(lambda: self._send(requests.list_objects, recursive))
        prefix = f"{self.key}/".lstrip("/")
        return [
            dataclasses.replace(info, key=info.key.removeprefix(prefix))
            for info in objects
            if info.key.startswith(prefix)  # a directory marker has the prefix itself as its key
        ]

    def download_to(self, path: Path, verify: Callable[[], object] = lambda: None) -> ObjectInfo:
        def download_file() -> ObjectInfo:
            info: ObjectInfo = self._send(requests.download_file, path.absolute())
            try:
                verify()
            except ValueError as error:
                raise ConnectionError(f"the download of {self} is corrupt: {error}") from None
            return info

        return self.retry_request(download_file)

    def check_writable(self) -> None:
        if not self.is_writable:
            raise ValueError(f"{self} is read-only; write to a directory, or to an s3://, gs:// or az:// URL")

    def write_bytes(self, data: bytes, condition: WriteCondition = None) -> None:
        """After a lost reply, the retry of a conditional put that succeeded raises `PreconditionError`."""
        self.check_writable()
        self.retry_request(lambda: self._send(requests.put_object, data, condition))

    def upload_from(self, path: Path, wait_for_bytes: requests.WaitForBytes | None = None) -> None:
        """With `wait_for_bytes`, the file may still be growing."""
        self.check_writable()

        def upload_file() -> None:
            first_bytes = math.inf if is_forwarding_requests() else requests.PART_BYTES
            is_growing = wait_for_bytes is not None and wait_for_bytes(first_bytes)
            is_streamed = is_growing or path.stat().st_size > first_bytes  # `wait_for_bytes` can cancel a stream
            self._send(requests.upload_file, path.absolute(), wait_for_bytes if is_streamed else None)

        self.retry_request(upload_file)

    def delete_objects(self, names: Iterable[str]) -> None:
        """Delete objects below this prefix. A missing object is not an error."""
        self.check_writable()

        def delete_keys(keys: list[str]) -> None:
            try:
                self.retry_request(lambda: self._send(requests.delete_objects, keys))
            except FileNotFoundError:  # GCS and Azure report it, and may have skipped the other keys
                for key in keys if len(keys) > 1 else ():
                    delete_keys([key])

        if keys := [(self / name).key for name in names]:
            delete_keys(keys)


Location = Path | RemotePath


def get_scheme(path: str | os.PathLike[str]) -> str | None:
    return match[1].lower() if (match := _SCHEME_PATTERN.match(os.fspath(path))) else None


def is_url(source: Any) -> bool:
    if isinstance(source, (str, os.PathLike)):
        return get_scheme(source) not in (None, "file")
    return isinstance(source, RemotePath)


def parse_location(
    path: str | os.PathLike[str] | RemotePath, storage_options: StorageOptions | None = None
) -> Location:
    if isinstance(path, RemotePath):
        return path
    if is_url(path):
        return RemotePath(*parse_url(os.fspath(path), storage_options))
    if get_scheme(path):
        parts = urllib.parse.urlsplit(os.fspath(path))
        if parts.netloc not in ("", "localhost"):
            raise ValueError("a file:// URL must name an absolute local path, as in file:///data/train")
        return Path(urllib.parse.unquote(parts.path))
    return Path(path).expanduser()
