"""Errors of requests to object storage. They name a cause, and hold no credentials."""

import re
from collections.abc import Iterable


class RemoteError(OSError):
    """A request failed, and no built-in subclass of `OSError` describes the cause."""


class BucketNotFoundError(RemoteError):
    """Not a `FileNotFoundError`, which callers take to mean that a store is yet to be created."""


class PreconditionError(RemoteError):
    """The object is not at the version that a conditional request named."""


class RangeNotSupportedError(RemoteError):
    """The server answered a range request with the whole object."""


class WrongRegionError(RemoteError):
    """The bucket is in another region than the request was signed for."""


_CREDENTIAL_REMEDY = "check the credentials in the environment or in storage_options"
_CREDENTIAL_LOOKUP_PATTERN = re.compile(
    r"/latest/api/token|/meta-data/iam/|/computeMetadata/|/metadata/identity/|token request", re.IGNORECASE
)
_TRANSIENT_STATUSES = (408, 429)
# After a lost reply, the repeated request to complete an upload finds none. The upload then starts again.
_TRANSIENT_CODES = ("RequestTimeout", "NoSuchUpload", "InvalidPart")


def translate_error(error: Exception, url: str, endpoint: str, secrets: Iterable[str]) -> OSError:
    """Return the error to raise for obstore's `error`, whose text may quote a signed request or a URL's query.

    obstore has one exception type for most failures, so the cause is in the text only.
    """
    text, type_name = str(error), type(error).__name__
    summary = text.partition("\n\nDebug source")[0]
    status = int(match[1]) if (match := re.search(r"status code: (\d{3})", summary)) else 0
    code = match[1] if (match := re.search(r"<Code>(\w+)</Code>", text)) else ""
    reply = " ".join(filter(None, [f"HTTP {status}" if status else "", code])) or "no details"
    if _CREDENTIAL_LOOKUP_PATTERN.search(summary):
        return PermissionError(
            f"no credentials were found for {url}; set them in the environment or in storage_options, "
            'or pass storage_options={"anon": True} for a public bucket'
        )
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return BucketNotFoundError(f"the bucket of {url} does not exist at {endpoint}; create it, or correct the URL")
    if code in ("PermanentRedirect", "AuthorizationHeaderMalformed") or "redirect without LOCATION" in summary:
        return WrongRegionError(f'the bucket of {url} is in another region; set storage_options["region"]')
    if (isinstance(error, FileNotFoundError) or status == 404) and code not in _TRANSIENT_CODES:
        return FileNotFoundError(f"{url} does not exist")
    if type_name in ("PermissionDeniedError", "UnauthenticatedError") or status in (401, 403) or "Token" in code:
        return PermissionError(f"access to {url} was denied ({reply}); {_CREDENTIAL_REMEDY}")
    if type_name in ("PreconditionError", "AlreadyExistsError") or status in (409, 412):
        return PreconditionError(f"{url} was changed by another writer")
    if status == 416:
        return RemoteError(f"{url} is truncated: it ends before the requested range")
    if status == 501:
        return RemoteError(f"{endpoint} does not implement a request that {url} needs ({reply})")
    if status >= 500 or status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
        return ConnectionError(f"{endpoint} failed to serve {url} ({reply})")
    if status:
        return RemoteError(f"{endpoint} rejected the request for {url} ({reply})")
    if re.search("Range request not supported|non-partial response", summary):
        return RangeNotSupportedError(f"{endpoint} does not support range requests, which {url} needs")
    if re.search("TimedOut|kind: Timeout", text):
        return TimeoutError(f'the request for {url} to {endpoint} timed out; storage_options["timeout"] sets the limit')
    if "ertificate" in text:
        return RemoteError(f'the TLS certificate of {endpoint} is invalid; set storage_options["root_certificate"]')
    if "kind: Connect" in text:
        return ConnectionError(f"the endpoint {endpoint} of {url} is unreachable")
    if re.search("HttpError|reqwest::Error|Invalid\\w+Response", text):
        return ConnectionError(f"the connection to {endpoint} was interrupted during the request for {url}")
    return RemoteError(f"the request for {url} failed: {redact_text(summary, secrets)}")


def redact_text(text: str, secrets: Iterable[str]) -> str:
    text = re.sub(r"\w+://\S+", "<URL>", text)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text.partition("\n")[0][:300]
