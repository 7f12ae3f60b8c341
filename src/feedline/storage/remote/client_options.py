"""Turn a URL and `storage_options` into the configuration of a connection, and keep its secrets out of pickles."""

import base64
import contextlib
import contextvars
import dataclasses
import multiprocessing.context
import os
import re
import secrets
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

StorageOptions = Mapping[str, Any]

_PROVIDERS = {
    **dict.fromkeys(["s3", "s3a"], "s3"),
    **dict.fromkeys(["gs", "gcs"], "gs"),
    **dict.fromkeys(["az", "azure", "abfs", "abfss"], "az"),
    **dict.fromkeys(["http", "https"], "http"),
}
_OPTION_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_storage_", "http": ""}
# The names that fsspec uses, and so pandas and Hugging Face Datasets.
_ALIASES = {"anon": "skip_signature", "endpoint_url": "endpoint", "region_name": "region", "sas_token": "sas_key"}
_S3_ALIASES = {"key": "access_key_id", "secret": "secret_access_key", "token": "session_token"}
# Any other option is treated as a secret.
_PUBLIC_OPTIONS = frozenset(
    [
        "account_name",
        "allow_http",
        "base_url",
        "endpoint",
        "max_retries",
        "profile",
        "region",
        "request_payer",
        "skip_signature",
        "timeout",
        "use_emulator",
        "virtual_hosted_style_request",
    ]
)
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_VARIABLE_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_")
# A password may contain "/", so it extends to the "@", unless it is a port. "?" alone is a wildcard.
_URL_PATTERN = re.compile(
    r"(?P<scheme>[^:]+):/{1,2}(?:(?P<user>[^/?]*|[^/:?]*:(?!\d+/)[^@]*)@)?(?P<host>[^/?]*)"
    r"(?P<key>.*?)(?:\?(?P<query>[\w.%-]+=.*))?",
    re.DOTALL,
)
_HOST_PATTERN = re.compile(r"([\w.-]+|\[[\w:.]+\])(:\d+)?")

_is_including_secrets = contextvars.ContextVar("is_including_secrets", default=False)
# Configurations are never released, so that a pickle without secrets finds them again in this process and its forks.
_configs_by_id: dict[str, "ClientConfig"] = {}
_configs_by_arguments: dict[str, "ClientConfig"] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class ClientConfig:
    """How to reach one bucket, or one HTTP server."""

    provider: str
    root_url: str
    options: dict[str, Any] = dataclasses.field(repr=False)
    config_id: str = dataclasses.field(repr=False, default_factory=lambda: secrets.token_hex(16))

    @property
    def endpoint(self) -> str | None:
        endpoint = self.options.get("base_url" if self.provider == "gs" else "endpoint")
        return None if endpoint is None else str(endpoint).rstrip("/")

    @property
    def is_plain_http(self) -> bool:
        return (self.endpoint or self.root_url).startswith("http://")

    def list_secrets(self) -> list[str]:
        values = [value for name, value in self.options.items() if name not in _PUBLIC_OPTIONS]
        values += [value for name, value in os.environ.items() if re.search("KEY|TOKEN|SECRET", name)]
        return [value for value in values if isinstance(value, str) and len(value) > 3]

    def __reduce__(self) -> tuple[Any, ...]:
        is_complete = _is_including_secrets.get() or multiprocessing.context.get_spawning_popen() is not None
        options = {name: value for name, value in self.options.items() if is_complete or name in _PUBLIC_OPTIONS}
        return _restore_config, (self.provider, self.root_url, options, self.config_id, is_complete)


def _restore_config(
    provider: str, root_url: str, options: dict[str, Any], config_id: str, is_complete: bool
) -> ClientConfig:
    if is_complete:
        return _configs_by_id.setdefault(config_id, ClientConfig(provider, root_url, options, config_id))
    return _configs_by_id.get(config_id) or _get_config(provider, root_url, options)


@contextlib.contextmanager
def include_secrets() -> Iterator[None]:
    """Within this context, pickles hold the secrets of `storage_options`. Send them only to a process of this job."""
    token = _is_including_secrets.set(True)
    try:
        yield
    finally:
        _is_including_secrets.reset(token)


def _get_config(provider: str, root_url: str, options: dict[str, Any]) -> ClientConfig:
    """Equal arguments share one configuration, and so one pool of connections."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLE_PREFIXES))
    arguments = repr((root_url, sorted(options.items()), variables))
    config = _configs_by_arguments.setdefault(arguments, ClientConfig(provider, root_url, options))
    return _configs_by_id.setdefault(config.config_id, config)


def parse_url(url: str, storage_options: StorageOptions | None) -> tuple[ClientConfig, str]:
    """Return the configuration and the object key. No error quotes `url`, because it may hold credentials."""
    match = _URL_PATTERN.fullmatch(url)
    assert match is not None
    scheme, user, host, query = match["scheme"].lower(), match["user"], match["host"], match["query"]
    if (provider := _PROVIDERS.get(scheme)) is None:
        raise ValueError(f"expected a local path or an s3://, gs://, az:// or https:// URL, found a {scheme}:// URL")
    if not _HOST_PATTERN.fullmatch(host):
        raise ValueError(f"the {scheme}:// URL has no valid bucket or host; expected {scheme}://bucket/prefix")
    key, options = match["key"], _normalize_options(provider, storage_options)
    name, _, password = map(urllib.parse.unquote, (user or "").partition(":"))
    if provider == "http":
        key, _, query = url[match.start("key") :].partition("#")[0].partition("?")
        key, options["query"] = urllib.parse.unquote(key), query
        if user:
            authorization = "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()
            options["default_headers"] = {"Authorization": authorization, **options.get("default_headers", {})}
    elif provider == "az" and not password:
        if user:  # abfss://container@account.dfs.core.windows.net
            host, options = name, {"account_name": host.partition(".")[0], **options}
        options = ({"sas_key": query} if query else {}) | options
    elif user and provider != "s3":
        raise ValueError(f"a {scheme}:// URL cannot hold a user or password; pass credentials in storage_options")
    else:
        options = _normalize_options(provider, dict(urllib.parse.parse_qsl(query or ""))) | options
        options = ({"access_key_id": name, "secret_access_key": password} if user else {}) | options
    endpoint_name = "base_url" if provider == "gs" else "endpoint"
    endpoints = [options.pop("endpoint", None), options.get(endpoint_name)]
    if endpoint := next(filter(None, [*endpoints, *map(os.getenv, _ENDPOINT_VARIABLES.get(provider, ()))]), None):
        if not re.fullmatch(r"https?://[^@?]+", endpoint):
            raise ValueError("the endpoint must start with https:// or http://, and have no user, password or query")
        options[endpoint_name] = endpoint
    parts = [part for part in key.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise ValueError(f'the {scheme}:// URL has ".." in its path, which object storage does not resolve')
    return _get_config(provider, f"{scheme if provider == 'http' else provider}://{host}", options), "/".join(parts)


def _normalize_options(provider: str, storage_options: StorageOptions | None) -> dict[str, Any]:
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a mapping, found {type(storage_options).__name__}")
    aliases = _ALIASES | {"headers": "default_headers"} | (_S3_ALIASES if provider == "s3" else {})
    options: dict[str, Any] = {}
    for name, value in (storage_options or {}).items():
        name = name.lower().removeprefix(_OPTION_PREFIXES[provider])
        if name in ("client_kwargs", "client_options") or _PROVIDERS.get(name) == provider:
            options |= _normalize_options(provider, value)
        elif value is not None and name not in _PROVIDERS:
            options[aliases.get(name, name)] = value
    for name, number_type, expected in ("timeout", float, "seconds > 0"), ("max_retries", int, "an integer >= 0"):
        if name in options:
            if not re.fullmatch(r"\d+" if number_type is int else r"(?=.*[1-9])\d*\.?\d+", str(options[name])):
                raise ValueError(f"storage_options[{name!r}] must be {expected}, found {options[name]!r}")
            options[name] = number_type(options[name])
    return options
