"""An HTTP proxy on the loopback interface, which injects latency and faults, and counts requests and bytes."""

import contextlib
import dataclasses
import http.client
import http.server
import random
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.parse
from pathlib import Path

from tests.support.minio import ACCESS_KEY, SECRET_KEY

# "lost_reply" forwards the request and resets the connection. "ignore_condition" acts like a server without
# conditional puts. A request can also be answered with any `(status, headers, body)`.
FAULTS = ("503", "reset", "stall", "short_body", "flipped_byte")
_CHUNK_BYTES = 1 << 20


@dataclasses.dataclass
class Request:
    method: str
    path: str
    # With names in lower case.
    headers: dict
    fault: object = None
    response_bytes: int = 0


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.upstream_address, timeout=120)
        with contextlib.closing(self.upstream), contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def proxy_request(self):
        proxy = self.server
        request = Request(self.command, self.path, {name.lower(): value for name, value in self.headers.items()})
        body = self.rfile.read(body_bytes := int(request.headers.get("content-length", 0)))
        if len(body) < body_bytes:
            raise ConnectionResetError
        proxy.requests.append(request)
        request.fault = fault = proxy.choose_fault(request)
        time.sleep(proxy.latency_seconds)
        if fault == "503":
            fault = 503, {}, b"<Error><Code>SlowDown</Code></Error>"
        if isinstance(fault, tuple):
            self._send_headers(fault[0], (fault[1] | {"Content-Length": len(fault[2])}).items())
            self.wfile.write(b"" if self.command == "HEAD" else fault[2])
            return
        if fault == "reset":
            self._reset_connection()
        headers = _remove_conditions(request, proxy) if fault == "ignore_condition" else request.headers
        self.upstream.request(self.command, self.path, body, headers)
        response = self.upstream.getresponse()
        if fault == "lost_reply":
            self._reset_connection()
        if fault in ("stall", "short_body", "flipped_byte"):
            self._send_damaged_response(request, response)
            return
        self._send_headers(response.status, response.getheaders())
        while chunk := response.read(_CHUNK_BYTES):
            request.response_bytes += len(chunk)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if response.chunked else chunk)
        if response.chunked:
            self.wfile.write(b"0\r\n\r\n")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = proxy_request

    def _send_headers(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def _send_damaged_response(self, request, response):
        content = bytearray(response.read())
        headers = [item for item in response.getheaders() if item[0].lower() != "transfer-encoding"]
        headers += [("Content-Length", len(content))] if response.chunked else []
        if request.fault != "flipped_byte":
            del content[len(content) // 2 :]
        elif content:
            content[self.server.generator.randrange(len(content))] ^= 1 << self.server.generator.randrange(8)
        request.response_bytes = len(content)
        if content or request.fault == "flipped_byte":
            self._send_headers(response.status, headers)
            self.wfile.write(content)
        if request.fault == "stall":
            self.connection.recv(1)  # until the client disconnects
        self.close_connection = request.fault != "flipped_byte"

    def _reset_connection(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        raise ConnectionResetError


def _remove_conditions(request, proxy):
    """The conditions are signed, so the request needs a new signature."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    unsigned_request = AWSRequest(request.method, f"http://{proxy.upstream_address}{request.path}")
    signer = S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1")
    signer.payload = lambda _: "UNSIGNED-PAYLOAD"
    signer.add_auth(unsigned_request)
    return dict(unsigned_request.headers)


class FaultProxy(http.server.ThreadingHTTPServer):
    """A context manager. The Host header is forwarded unchanged, so that signatures stay valid."""

    request_queue_size = 256

    def __init__(self, upstream_endpoint, latency_seconds=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_address = urllib.parse.urlsplit(upstream_endpoint).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.storage_options = {"endpoint": self.endpoint, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        self.latency_seconds = latency_seconds
        self.choose_fault = lambda request: None
        self.generator = random.Random(0)
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.shutdown()
        self.server_close()

    def shutdown_request(self, request):
        request.close()  # without the FIN that would precede a reset

    @property
    def request_count(self):
        return len(self.requests)

    @property
    def response_bytes(self):
        return sum(request.response_bytes for request in self.requests)

    def reset_counters(self):
        self.requests = []

    def inject_random_faults(self, probability, seed=0, faults=FAULTS):
        generator = self.generator = random.Random(seed)
        self.choose_fault = lambda request: generator.choice(faults) if generator.random() < probability else None


@contextlib.contextmanager
def start_latency_proxy(upstream_endpoint, latency_seconds):
    """Yield the endpoint of a proxy in another process, which does not compete for this process's GIL."""
    command = [sys.executable, "-m", __name__, upstream_endpoint, str(latency_seconds)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


if __name__ == "__main__":
    with FaultProxy(sys.argv[1], float(sys.argv[2])) as running_proxy:
        print(running_proxy.endpoint, flush=True)
        sys.stdin.read()  # until the parent exits
