"""A MinIO server on the loopback interface. `python -m tests.support.minio` installs it in the virtual environment."""

import asyncio
import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from feedline.storage.remote.client import parse_location

INSTALL_DIRECTORY = Path(sys.prefix, "minio")
EXECUTABLE = INSTALL_DIRECTORY / "bin" / "minio"
ACCESS_KEY, SECRET_KEY = "feedline-access-key", "feedline/secret+key"
# Nothing listens on this port, so a lookup that is sent to it fails at once.
CLOSED_ENDPOINT = "http://127.0.0.1:1"
# Points every endpoint and credential lookup of obstore and botocore at loopback.
ISOLATED_ENVIRONMENT = {
    "AWS_ENDPOINT_URL": CLOSED_ENDPOINT,
    "AWS_METADATA_ENDPOINT": CLOSED_ENDPOINT,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "GOOGLE_BASE_URL": CLOSED_ENDPOINT,
    "GOOGLE_SKIP_SIGNATURE": "true",
    "AZURE_STORAGE_ENDPOINT": CLOSED_ENDPOINT,
    "AZURE_SKIP_SIGNATURE": "true",
    "NO_PROXY": "127.0.0.1",
}
_START_TIMEOUT_SECONDS = 60


def isolate_environment():
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        del os.environ[name]
    os.environ.update(ISOLATED_ENVIRONMENT)


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class MinioServer:
    """A context manager. The server has the buckets "test" and "public"; anyone may read the second."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.port = _find_free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.storage_options = {"endpoint": self.endpoint, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        self.environment = ISOLATED_ENVIRONMENT | {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
        }

    def __enter__(self):
        if not EXECUTABLE.exists():
            raise FileNotFoundError(f"{EXECUTABLE} is missing; run `python -m tests.support.minio`")
        self.directory.mkdir(parents=True, exist_ok=True)
        environment = {
            "HOME": str(self.directory),
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            # No update check, report or console. Any other outbound request would go to a closed loopback port.
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            "HTTP_PROXY": CLOSED_ENDPOINT,
            "HTTPS_PROXY": CLOSED_ENDPOINT,
            "MINIO_CI_CD": "on",  # allocates less memory, and accepts the root disk
        }
        command = [EXECUTABLE, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", self.directory / "data"]
        log_path = self.directory / "minio.log"
        with log_path.open("wb") as log_file, contextlib.ExitStack() as stack:
            self.process = subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file)
            stack.push(self)
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while not self._is_ready():
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"MinIO did not start: {log_path.read_text()}")
                time.sleep(0.05)
            self.create_bucket("test")
            self.create_bucket("public", is_public=True)
            stack.pop_all()
        return self

    def __exit__(self, *exception_info):
        self.process.kill()
        self.process.wait()

    def _is_ready(self):
        with contextlib.suppress(OSError):
            return self._send_request("GET", "/") == 200
        return False

    def _send_request(self, method, path, body=b""):
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        request = AWSRequest(method, self.endpoint + path, data=body)
        S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(request)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request(method, path, body, dict(request.headers))
            return connection.getresponse().status

    def create_bucket(self, name, is_public=False):
        assert self._send_request("PUT", f"/{name}") == 200
        if is_public:
            statement = {
                "Effect": "Allow",
                "Principal": "*",
                "Action": ["s3:GetObject", "s3:ListBucket"],
                "Resource": [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"],
            }
            policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
            assert self._send_request("PUT", f"/{name}?policy=", policy.encode()) == 204

    def upload_directory(self, directory, url):
        """Copy every file, as `aws s3 sync` does."""
        prefix = parse_location(url, self.storage_options)
        for path in filter(Path.is_file, Path(directory).rglob("*")):
            (prefix / path.relative_to(directory).as_posix()).upload_from(path)

    def download_directory(self, url, directory):
        prefix = parse_location(url, self.storage_options)
        for info in prefix.list_objects():
            path = Path(directory, info.key)
            path.parent.mkdir(parents=True, exist_ok=True)
            (prefix / info.key).download_to(path)


async def install_minio():
    import rattler

    packages = await rattler.solve(["conda-forge"], ["minio-server"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(packages, INSTALL_DIRECTORY, show_progress=False)


if __name__ == "__main__" and not EXECUTABLE.exists():
    asyncio.run(install_minio())
