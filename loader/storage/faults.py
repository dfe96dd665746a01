"""What a client's exception means: whether to try again, when, and what to tell the user."""

import errno
import ftplib
import math
import os
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import parsedate_to_datetime

import tenacity

from loader.collector import running_gc
from loader.errors import LoaderError, NotFoundError, StorageError, UsageError, printable
from loader.storage.waiting import Silence, Watch, pause

_ATTEMPTS = 9
_ATTEMPTS_TO_CONNECT = 4
_LONGEST_RETRY_AFTER = 120
_TIMEOUT = 50
# Shares of the timeout. A stalled connection is dropped early, and a server that is only slow gets its time.
_SILENCES = (0.08, 0.12, 0.2, 0.6)
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, max=5)
_PASSING_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505}
# By name, since the clients that define them are optional.
_PASSING_ERRORS = {
    *("ConnectionError", "TimeoutError", "EOFError", "gaierror", "error_temp", "SSHException"),
    *("ClientConnectionError", "ClientPayloadError", "HttpProcessingError"),
    *("HTTPClientError", "IncompleteReadError", "TransportError"),
}
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*")


class Status(Exception):
    """An HTTP answer that is not the file."""

    def __init__(self, status: int, reason: str | None, headers: Mapping[str, str]) -> None:
        super().__init__(f"the server answers {status} {reason or ''}".strip())
        self.status, self.retry_after = status, headers.get("retry-after", "")


def redact(text: object) -> str:
    """Remove credentials and query strings from the URLs in a text."""
    return printable(_SECRETS.sub("", str(text)))


def timeout() -> float:
    text = os.environ.get("LOADER_TIMEOUT") or _TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not seconds > 0:
        raise UsageError(f"LOADER_TIMEOUT is {text!r}. Set it to a number of seconds above 0.")
    return seconds


def http_date(text: str) -> float | None:
    try:
        return parsedate_to_datetime(text).timestamp()
    except (ValueError, OverflowError):
        return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _answer(error: BaseException) -> Status | None:
    for cause in _causes(error):
        if isinstance(cause, Status):
            return cause
        response = getattr(cause, "response", None)
        if isinstance(response, dict) and (boto := response.get("ResponseMetadata")):
            return Status(boto["HTTPStatusCode"], response["Error"].get("Code"), boto["HTTPHeaders"])
        if status := getattr(response, "status_code", None):
            return Status(status, None, {})
    return None


def status_of(error: BaseException) -> int | None:
    if answer := _answer(error):
        return answer.status
    if isinstance(error, PermissionError) or type(error).__name__ == "AuthenticationException":
        return 403
    if isinstance(error, ftplib.error_perm):
        return {"530": 403, "550": 404, "501": 404}.get(str(error)[:3])
    # Some clients raise FileNotFoundError from any failure.
    if isinstance(error, FileNotFoundError | NotADirectoryError) and not _is_broken_link(error):
        return 404
    return None


def _is_broken_link(error: BaseException) -> bool:
    causes = list(_causes(error))
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        return False
    return any(kind.__name__ in _PASSING_ERRORS for cause in causes for kind in type(cause).__mro__)


def may_pass(error: BaseException) -> bool:
    if isinstance(error, LoaderError):
        return False
    status = status_of(error)
    return status in _PASSING_STATUSES if status else _is_broken_link(error)


def _retry_after(error: BaseException) -> float:
    text = answer.retry_after.strip() if (answer := _answer(error)) else ""
    return float(text) if text.isdecimal() else max((http_date(text) or 0) - time.time(), 0)


def _finds_no_server(error: BaseException) -> bool:
    return any(
        isinstance(cause, socket.gaierror) or getattr(cause, "errno", None) == errno.ECONNREFUSED
        for cause in _causes(error)
    )


def retrying[T](attempt: Callable[[Watch], T], connected: bool, timed: bool = True) -> T:
    """Until the server has been ``connected`` to, its absence is more likely a wrong address than a restart."""
    limits = [share * timeout() if timed else math.inf for share in _SILENCES]
    failures: list[Exception] = []

    def once() -> T:
        try:
            return attempt(Watch(limits[0]))
        except Exception as error:
            failures.append(error)
            if isinstance(error, Silence):
                del limits[0]
            raise

    def gives_up(_: object) -> bool:
        attempts = _ATTEMPTS_TO_CONNECT if not connected and _finds_no_server(failures[-1]) else _ATTEMPTS
        return not limits or len(failures) >= attempts or _retry_after(failures[-1]) > _LONGEST_RETRY_AFTER

    return tenacity.Retrying(
        sleep=pause,
        stop=gives_up,
        wait=lambda state: _BACKOFF(state) + _retry_after(failures[-1]),
        retry=tenacity.retry_if_exception(may_pass),
        reraise=True,
    )(once)


@contextmanager
def network_errors(action: str, url: str) -> Iterator[None]:
    """Goes around each use of the network.

    Clients raise errors of many kinds, which quote whole URLs, so the cause is not chained.
    """
    try:
        with running_gc():
            yield
    except LoaderError:
        raise
    except Exception as error:
        start, status = f"Cannot {action} {redact(url)}", status_of(error)
        if status in (401, 403):
            raise StorageError(f"{start}: access is denied ({status}). Check your credentials.") from None
        if status == 404:
            raise NotFoundError(f"{start}: it was not found (404). Check the address.") from None
        if isinstance(error, Silence):
            raise StorageError(
                f"{start}: it timed out, after {timeout():g} seconds without a byte from the server. "
                "Check the connection, or set LOADER_TIMEOUT to wait longer."
            ) from None
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        detail = str(cause) if isinstance(cause, Status) else f"{type(cause).__name__}: {cause}"
        if status and str(status) not in detail:
            detail += f" ({status})"
        if wait := _retry_after(error):
            detail += f", and asks for a wait of {wait:.0f} seconds"
        raise StorageError(
            f"{start}: {redact(detail)[:500].rstrip('.')}. Check the connection and the address, and try again."
        ) from None
