import concurrent.futures
import functools
import http.server
import multiprocessing
import pickle
import sys
import threading
import traceback
import urllib.parse
from pathlib import Path

import pytest

from feedline.storage.remote.client import RemotePath, parse_location
from feedline.storage.remote.errors import BucketNotFoundError, PreconditionError, RemoteError
from tests.support.minio import ACCESS_KEY, CLOSED_ENDPOINT, SECRET_KEY
from tests.support.proxy import FAULTS

CONTENT = bytes(range(256)) * 40
FAST_FAILURE = {"timeout": 0.3, "max_retries": 1}


def verify_content(data):
    if bytes(data) not in CONTENT:
        raise ValueError("checksum mismatch")


def assert_no_secrets(error, *secrets):
    text = "".join(traceback.format_exception(error, limit=0)) + repr(error) + str(pickle.dumps(error))
    assert error.__context__ is None and error.__cause__ is None
    assert not [secret for secret in (ACCESS_KEY, SECRET_KEY, *secrets) if secret in text]


@pytest.fixture
def object_url(bucket_url):
    parse_location(f"{bucket_url}/a b+%.bin").write_bytes(CONTENT)
    return f"{bucket_url}/a b+%.bin"


@pytest.mark.parametrize(
    ("url", "expected_url"),
    [
        ("s3://bucket/a//b/", "s3://bucket/a/b"),
        (Path("s3://bucket/a"), "s3://bucket/a"),
        ("S3://name:hunter/2@bucket/a@b", "s3://bucket/a@b"),
        ("s3://bucket/part-?.csv", "s3://bucket/part-?.csv"),
        ("s3://bucket/a?secret=hunter2&key=name", "s3://bucket/a"),
        ("gcs://bucket", "gs://bucket"),
        ("az://container/a?sv=1&sig=hunter2", "az://container/a"),
        ("abfss://container@account.dfs.core.windows.net/a", "az://container/a"),
        ("https://name:hunter2@127.0.0.1:1/a%20b?hunter2#c", "https://127.0.0.1:1/a b"),
        ("http://127.0.0.1:1/a@b", "http://127.0.0.1:1/a@b"),
    ],
)
def test_parsed_url_shows_no_credentials(url, expected_url):
    path = parse_location(url, {"headers": {"Authorization": "hunter2"}})
    assert isinstance(path, RemotePath) and str(path) == expected_url
    assert "hunter" not in f"{path!r} {path.config!r} {path.identity} {pickle.dumps(path)}"
    assert pickle.loads(pickle.dumps(path)) == path


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("ftp://name:hunter2@host/a", {}, "found a ftp:// URL"),
        ("s3:///a", {}, "no valid bucket"),
        ("gs://name:hunter2@bucket/a", {}, "cannot hold a user"),
        ("s3://bucket/../a", {}, "does not resolve"),
        ("s3://bucket/a", {"timeout": 0}, "must be seconds > 0, found 0"),
        ("s3://bucket/a", {"endpoint": "http://name:hunter2@127.0.0.1:1"}, "have no user"),
        ("s3://bucket/a", {"secrit": "hunter2"}, "secrit"),
        ("s3://bucket/a", {"secret": "hunter2"}, "both access_key_id and secret_access_key"),
    ],
)
def test_invalid_url_or_option_is_rejected(url, options, message):
    with pytest.raises(ValueError, match=message) as error_info:
        parse_location(url, options).read_bytes()
    assert_no_secrets(error_info.value, "hunter2")


def test_missing_extra_gives_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(ImportError, match="pip install obstore botocore"):
        parse_location("s3://without-obstore/a").read_bytes()


def test_requests_round_trip(object_url, tmp_path):
    path = parse_location(object_url)
    assert path.read_bytes() == CONTENT and path.read_range(3, 700) == CONTENT[3:700]
    assert path.download_to(tmp_path / "copy").size == path.stat().size == len(CONTENT)
    (path.parent / "nested/copy").upload_from(tmp_path / "copy")
    assert [info.key for info in path.parent.list_objects()] == [path.name, "nested/copy"]
    assert [info.key for info in path.parent.list_objects(recursive=False)] == [path.name]
    for start in len(CONTENT) - 1, len(CONTENT) + 1:
        with pytest.raises(RemoteError, match="truncated"):
            path.read_range(start, start + 5)
    old_version = path.stat()
    path.write_bytes(b"new", old_version)
    for condition in "absent", old_version:
        with pytest.raises(PreconditionError):
            path.write_bytes(b"newer", condition)
    path.parent.delete_objects([path.name, "missing"])
    assert not path.exists()


@pytest.mark.parametrize(
    ("url", "options", "error_type", "message"),
    [
        ("s3://missing/a", {}, BucketNotFoundError, "bucket of s3://missing/a does not exist"),
        ("s3://test/missing", {}, FileNotFoundError, "s3://test/missing does not exist"),
        ("s3://test/a", {"key": ACCESS_KEY, "secret": "hunter2"}, PermissionError, "denied .*SignatureDoesNotMatch"),
        ("s3://hunter1:hunter2@test/a", {}, PermissionError, "denied .*InvalidAccessKeyId"),
        ("s3://test/a", {"anon": True}, PermissionError, "denied .*AccessDenied"),
        ("s3://test/a", {"endpoint_url": CLOSED_ENDPOINT}, ConnectionError, "127.0.0.1:1 .* is unreachable"),
        ("gs://test/a", {}, ConnectionError, "127.0.0.1:1 .* is unreachable"),
        ("az://test/a?sig=hunter2", {"account_name": "name"}, ConnectionError, "127.0.0.1:1 .* is unreachable"),
        ("http://name:hunter1@127.0.0.1:1/a?token=hunter2", {}, ConnectionError, "unreachable"),
    ],
)
def test_error_names_its_cause(minio, url, options, error_type, message):
    with pytest.raises(error_type, match=message) as error_info:
        parse_location(url, options | {"max_retries": 0}).stat()
    assert_no_secrets(error_info.value, "hunter")


def test_credentials_come_from_each_source(object_url, minio, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(PermissionError, match="no credentials were found"):
        parse_location(object_url).read_bytes()

    keys = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    (tmp_path / "config").write_text(f"[default]\n{keys}[profile lab]\n{keys}endpoint_url = {minio.endpoint}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert parse_location(object_url).read_bytes() == CONTENT
    with pytest.raises(PermissionError, match=r"profile .*absent"):
        parse_location(object_url, {"profile": "absent"}).read_bytes()

    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN":
        monkeypatch.setenv(name, "of-another-account")
    assert parse_location(object_url, {"profile": "lab"}).read_bytes() == CONTENT
    assert parse_location(object_url, minio.storage_options).read_bytes() == CONTENT
    assert parse_location(object_url.replace("//", f"//{ACCESS_KEY}:{SECRET_KEY}@")).read_bytes() == CONTENT


def test_explicit_options_override_the_environment(object_url, minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", CLOSED_ENDPOINT)
    options = {"s3": {"client_kwargs": {"endpoint_url": minio.endpoint}}, "https": {"headers": {}}, "max_retries": 0}
    assert parse_location(object_url, options).read_bytes() == CONTENT


def test_bucket_region_is_discovered(object_url, proxy):
    redirect = 301, {"x-amz-bucket-region": "eu-west-3"}, b""
    proxy.choose_fault = lambda request: None if "eu-west-3" in request.headers.get("authorization", "") else redirect
    assert parse_location(object_url, proxy.storage_options).read_bytes() == CONTENT


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_retried_a_bounded_number_of_times(object_url, proxy, fault):
    path = parse_location(object_url, proxy.storage_options | FAST_FAILURE)
    proxy.choose_fault = lambda request: fault if proxy.request_count != 2 else None
    assert path.read_range(0, 5000, verify_content) == CONTENT[:5000]
    with pytest.raises({"stall": TimeoutError, "flipped_byte": ValueError}.get(fault, ConnectionError)) as error_info:
        path.read_bytes(verify_content)
    assert proxy.request_count == 4
    assert_no_secrets(error_info.value)


def test_http_url_sends_its_credentials_and_is_read_only(minio, proxy):
    parse_location("s3://public/http/a b").write_bytes(CONTENT)
    path = parse_location(f"{proxy.endpoint}/public/http?token=a%2Fb") / "a b"
    assert path.read_range(1, 9) == CONTENT[1:9]
    assert proxy.requests[-1].path == "/public/http/a%20b?token=a%2Fb"
    with pytest.raises(ValueError, match="read-only"):
        path.write_bytes(b"")
    proxy.choose_fault = lambda request: (401, {}, request.headers["authorization"].encode())
    with pytest.raises(PermissionError) as error_info:
        parse_location(f"http://name:hunter2@{urllib.parse.urlsplit(proxy.endpoint).netloc}/a").read_bytes()
    assert proxy.requests[-1].headers["authorization"] == "Basic bmFtZTpodW50ZXIy"
    assert_no_secrets(error_info.value, "hunter2", "bmFtZTpodW50ZXIy")


def test_server_without_range_requests_is_readable(tmp_path):
    (tmp_path / "a").write_bytes(CONTENT)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        assert parse_location(f"http://127.0.0.1:{server.server_port}/a").read_range(300, 900) == CONTENT[300:900]
        server.shutdown()


def read_in_threads(path):
    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        parts = executor.map(lambda start: path.read_range(start, start + 1024), range(0, len(CONTENT), 1024))
        assert b"".join(parts) == CONTENT
    with pytest.raises(FileNotFoundError):
        (path.parent / "missing").read_bytes()


def test_forked_child_sends_requests(object_url, minio, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    path = parse_location(object_url, minio.storage_options)
    read_in_threads(path)
    child = multiprocessing.get_context("fork").Process(target=read_in_threads, args=(path,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.slow
def test_spawned_child_receives_secrets(object_url, minio, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "of-another-account")
    path = parse_location(object_url, minio.storage_options)
    child = multiprocessing.get_context("spawn").Process(target=path.read_bytes, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
