"""One attempt at each kind of request. Arguments and results can be pickled, so another process can run it."""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from feedline.storage.remote.client_options import ClientConfig
from feedline.storage.remote.client_stores import create_object_store, find_bucket_region
from feedline.storage.remote.errors import WrongRegionError, translate_error

PART_BYTES, _CONCURRENT_PARTS = 8 << 20, 8
_STREAM_CHUNK_BYTES = 1 << 20

# Never released: in a forked child, even releasing an obstore object needs threads that are gone.
_stores: dict[tuple[ClientConfig, bool, str | None], Any] = {}
_regions: dict[ClientConfig, str] = {}
_store_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class ObjectInfo:
    key: str
    size: int
    # In seconds since the Unix epoch, by the server's clock.
    modified_time: float
    e_tag: str | None
    version: str | None


WriteCondition = ObjectInfo | Literal["absent"] | None
# Waits until that many bytes of a file are final. Returns False, sooner, once the whole file is final.
WaitForBytes = Callable[[float], bool]


def send_request(config: ClientConfig, request: Callable[..., Any], key: str, *arguments: Any) -> Any:
    """Return `request(store, key, *arguments)`. Raise an error without credentials, and without a `__context__`."""
    store_key = config, request is upload_file, _regions.get(config)
    with _store_lock:
        if store_key not in _stores:
            _stores[store_key] = create_object_store(*store_key)
    try:
        return request(_stores[store_key], key, *arguments)
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # the local disk
            raise
        url = f"{config.root_url}/{key}"
        failure = translate_error(error, url, config.endpoint or config.root_url, config.list_secrets())
    is_region_unknown = isinstance(failure, WrongRegionError) and store_key[2] is None and config.provider == "s3"
    if is_region_unknown and (region := find_bucket_region(config, _stores[store_key].config.get("endpoint"))):
        _regions[config] = region
        return send_request(config, request, key, *arguments)
    raise failure


def _to_object_info(metadata: Any) -> ObjectInfo:
    modified_time = metadata["last_modified"].timestamp()
    return ObjectInfo(metadata["path"], metadata["size"], modified_time, metadata["e_tag"], metadata["version"])


def get_object(store: Any, key: str) -> tuple[bytes, ObjectInfo]:
    result = store.get(key)
    info = _to_object_info(result.meta)
    return bytes(result.bytes()), info


def get_range(store: Any, key: str, start: int, end: int) -> memoryview:
    return memoryview(store.get_range(key, start=start, end=end))


def scan_to_range(store: Any, key: str, start: int, end: int) -> memoryview:
    """Read a range from a server that sends only whole objects."""
    data, offset = bytearray(), 0
    for chunk in store.get(key).stream(_STREAM_CHUNK_BYTES):
        data += memoryview(chunk)[max(start - offset, 0) : end - offset]
        if (offset := offset + len(chunk)) >= end:
            break
    return memoryview(data)


def get_info(store: Any, key: str) -> ObjectInfo:
    # The body is not read. A reply to HEAD would not name the cause of an error, and a presigned URL allows only GET.
    return _to_object_info(store.get(key).meta)


def list_objects(store: Any, key: str, is_recursive: bool) -> list[ObjectInfo]:
    if is_recursive:
        return [_to_object_info(metadata) for page in store.list(key or None, chunk_size=1000) for metadata in page]
    return list(map(_to_object_info, store.list_with_delimiter(key or None)["objects"]))


def download_file(store: Any, key: str, path: Path) -> ObjectInfo:
    result = store.get(key)
    info = _to_object_info(result.meta)
    with path.open("wb") as file:
        file.writelines(result.stream(_STREAM_CHUNK_BYTES))
    return info


def put_object(store: Any, key: str, data: bytes, condition: WriteCondition) -> None:
    mode: Any = "create" if condition else "overwrite"
    if isinstance(condition, ObjectInfo):
        mode = {name: value for name in ("e_tag", "version") if (value := getattr(condition, name))}
    store.put(key, data, mode=mode, use_multipart=False)


def upload_file(store: Any, key: str, path: Path, wait_for_bytes: WaitForBytes | None) -> None:
    def read_parts() -> Iterator[bytes]:
        with path.open("rb", buffering=0) as file:
            while wait_for_bytes and (wait_for_bytes(file.tell() + PART_BYTES) or file.tell() < path.stat().st_size):
                yield file.read(PART_BYTES)

    store.put(key, read_parts() if wait_for_bytes else path, chunk_size=PART_BYTES, max_concurrency=_CONCURRENT_PARTS)


def delete_objects(store: Any, key: str, keys: list[str]) -> None:
    store.delete(keys)
