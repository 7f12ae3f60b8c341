"""Create obstore's objects from a configuration, the environment and AWS profiles."""

import contextlib
import datetime
import http.client
import os
import urllib.parse
from pathlib import Path
from typing import Any

from feedline.storage.remote.client_options import ClientConfig
from feedline.storage.remote.errors import redact_text

DEFAULT_TIMEOUT_SECONDS = 30.0
DEFAULT_MAX_RETRIES = 8
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.05, 5.0
# The HTTP client cannot tell a slow upload from a stalled one, so a part gets a multiple of the timeout.
_UPLOAD_TIMEOUT_FACTOR = 10
_CLIENT_OPTIONS = frozenset(
    [
        "allow_http",
        "allow_invalid_certificates",
        "connect_timeout",
        "default_headers",
        "http1_only",
        "http2_only",
        "pool_idle_timeout",
        "pool_max_idle_per_host",
        "proxy_ca_certificate",
        "proxy_excludes",
        "proxy_url",
        "root_certificate",
        "user_agent",
    ]
)
_INSTALL_COMMAND = "pip install obstore botocore, which are feedline's remote extra"
_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}


def import_obstore(config: ClientConfig) -> Any:
    try:
        import obstore.store
    except ImportError:
        raise ImportError(f"{config.root_url} requires the obstore package; run {_INSTALL_COMMAND}") from None
    return obstore


def create_object_store(config: ClientConfig, is_for_uploads: bool, region: str | None) -> Any:
    stores = import_obstore(config).store
    options = dict(config.options)
    timeout = datetime.timedelta(seconds=options.pop("timeout", DEFAULT_TIMEOUT_SECONDS))
    max_retries = options.pop("max_retries", DEFAULT_MAX_RETRIES)
    if config.provider == "s3":
        options = _add_aws_credentials(options, config) | ({"region": region} if region else {})
        if config.endpoint and "AWS_ENDPOINT_URL_S3" in os.environ:  # obstore would prefer the variable
            options["aws_endpoint_url_s3"] = config.endpoint
    endpoint = options.get("endpoint") or config.endpoint or config.root_url
    client_options = {
        "allow_http": endpoint.startswith("http://"),
        "connect_timeout": min(timeout, datetime.timedelta(seconds=5)),
        "read_timeout": timeout * (_UPLOAD_TIMEOUT_FACTOR if is_for_uploads else 1),
        "timeout": datetime.timedelta(days=1),
    } | {name: options.pop(name) for name in _CLIENT_OPTIONS & options.keys()}
    # Other requests are retried by the caller, which also verifies them. Only obstore can retry a single part.
    retry_config = {
        "max_retries": max_retries if is_for_uploads else 0,
        "backoff": {
            "init_backoff": datetime.timedelta(seconds=INITIAL_BACKOFF_SECONDS),
            "max_backoff": datetime.timedelta(seconds=MAX_BACKOFF_SECONDS),
            "base": 2,
        },
    }
    arguments = {"client_options": client_options, "retry_config": retry_config}
    try:
        if config.provider == "http":
            query = options.pop("query", "")
            if unknown_names := sorted(options.keys() - {"skip_signature"}):
                raise ValueError(f"{unknown_names[0]!r} does not apply to an HTTP server")
            return stores.HTTPStore(config.root_url + (f"/?{query}" if query else ""), **arguments)
        store_type = {"s3": stores.S3Store, "gs": stores.GCSStore, "az": stores.AzureStore}[config.provider]
        return store_type(config.root_url.partition("://")[2], **arguments, **options)
    except Exception as error:
        reason = redact_text(str(error), config.list_secrets())
    raise ValueError(f"storage_options or the environment is invalid for {config.root_url}: {reason}")


def _add_aws_credentials(options: dict[str, Any], config: ClientConfig) -> dict[str, Any]:
    """Apply the AWS command line's order: explicit keys, an explicit profile, the environment, the default profile."""
    profile = options.pop("profile", None)
    if "access_key_id" in options or "secret_access_key" in options:
        # As a provider, so that obstore does not add a session token from the environment, which has other keys.
        keys = {name: options.pop(name, None) for name in ("access_key_id", "secret_access_key")}
        if not all(keys.values()):
            raise ValueError(f"{config.root_url} needs both access_key_id and secret_access_key, but has only one")
        credentials = {**keys, "token": options.pop("session_token", None), "expires_at": None}
        options["credential_provider"] = lambda: credentials
    is_anonymous = str(options.get("skip_signature", os.getenv("AWS_SKIP_SIGNATURE"))).lower() in ("true", "1")
    needs_credentials = not (
        is_anonymous or "credential_provider" in options or (os.getenv("AWS_ACCESS_KEY_ID") and profile is None)
    )
    has_files = any(Path(os.getenv(name, path)).expanduser().is_file() for name, path in _PROFILE_FILES.items())
    if not (profile or os.getenv("AWS_PROFILE") or has_files):
        return options
    try:
        import botocore.session
    except ImportError:
        if not needs_credentials:
            return options
        raise ImportError(f"AWS profiles require the botocore package; run {_INSTALL_COMMAND}") from None
    try:
        session = botocore.session.Session(profile=profile)
        profile_options = {
            "region": os.getenv("AWS_REGION") or session.get_config_variable("region"),
            "endpoint": session.get_scoped_config().get("endpoint_url"),
        }
        if needs_credentials and (profile_credentials := session.get_credentials()):
            options["credential_provider"] = lambda: _freeze_credentials(profile_credentials)
            options["credential_provider"]()  # an expired login fails here, with botocore's explanation
        return {name: value for name, value in profile_options.items() if value} | options
    except Exception as error:
        reason = redact_text(str(error), config.list_secrets())
    raise PermissionError(f"the AWS profile for {config.root_url} is unusable: {reason}")


def _freeze_credentials(credentials: Any) -> dict[str, Any]:
    # botocore renews temporary credentials at least 10 minutes before they expire.
    expiry_time = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=10)
    keys = credentials.get_frozen_credentials()
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": expiry_time,
    }


def find_bucket_region(config: ClientConfig, endpoint_url: str | None) -> str | None:
    """S3 names a bucket's region in a header of any reply, even to an unsigned request."""
    endpoint = urllib.parse.urlsplit((config.endpoint or endpoint_url or "https://s3.amazonaws.com").rstrip("/"))
    connection_type = http.client.HTTPSConnection if endpoint.scheme == "https" else http.client.HTTPConnection
    connection = connection_type(endpoint.netloc, timeout=config.options.get("timeout", DEFAULT_TIMEOUT_SECONDS))
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
        connection.request("HEAD", f"{endpoint.path}/{config.root_url.partition('://')[2]}")
        return connection.getresponse().getheader("x-amz-bucket-region")
    return None
