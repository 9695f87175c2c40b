"""Files in buckets, on web servers and on the local disk, through one set of calls with plain errors."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runyard.base.errors import RunyardError, UserError
from runyard.base.files import replacing, walk_files, write_atomic
from runyard.base.places import is_url

_VERSION_KEYS = ("md5Hash", "generation", "ETag", "Last-Modified")
_SILENCE_SECONDS = 120


class StorageError(RunyardError):
    """A request failed, and may work later."""


class NotFound(StorageError):
    """The storage answered that there is no such file or bucket."""


@dataclass(frozen=True)
class FileInfo:
    url: str
    size: int | None  # a web server need not say
    version: str  # changes with the content; empty if the server offers nothing that does


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def shown(url: str) -> str:
    """The URL for a message: without the password or signature that a web address may carry."""
    if not is_web(url):
        return url
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def describe(url: str, timeout: float | None = None) -> FileInfo:
    with _request("read", url) as system:
        info = system.info(url, timeout=timeout)
    if info["type"] != "file":
        raise UserError(f"{shown(url)} is a folder. For the files in it, write {url.rstrip('/')}/*")
    return _file_info(url, info)


def matching(url: str, timeout: float | None = None) -> list[FileInfo]:
    """The file at a URL, or the files that a URL glob matches, by name."""
    if not ("*" in url.partition("?")[0] if is_web(url) else any(sign in url for sign in "*?[")):
        return [describe(url, timeout)]
    if is_web(url):  # a page of links, whose failure to load fsspec would report as an empty folder
        describe(url.partition("*")[0].rpartition("/")[0] + "/", timeout)
    with _request("list", url) as system:
        found = sorted(system.glob(url, detail=True, timeout=timeout).items())
    files = [(name, info) for name, info in found if info["type"] == "file" and not name.endswith("/")]
    if is_web(url):
        return [describe(link, timeout) for link, _ in files]
    return [_file_info(f"{url.partition('://')[0]}://{name}", info) for name, info in files]


def sizes(folder: str) -> dict[str, int]:
    """Every file below a folder, by relative name. A folder that does not exist has none."""
    with _request("list", folder) as system:
        if system is None:
            return _local_sizes(Path(folder))
        prefix = folder.partition("://")[2].rstrip("/") + "/"
        try:
            found = system.find(folder, detail=True).items()
        except FileNotFoundError:
            return {}
        return {name.removeprefix(prefix): info["size"] for name, info in found if name.startswith(prefix)}


def read(url: str) -> bytes:
    with _request("read", url) as system:
        return Path(url).read_bytes() if system is None else system.cat_file(url)


def download(url: str, target: Path) -> None:
    """A failure may leave part of `target`, so pass a draft."""
    with _request("download", url) as system:
        shutil.copyfile(url, target) if system is None else system.get_file(url, str(target))


def write(url: str, content: bytes) -> None:
    """Like `upload`, this shows readers the whole file or none of it."""
    with _request("write", url) as system:
        write_atomic(_with_parents(url), content) if system is None else system.pipe_file(url, content)


def upload(source: Path, url: str) -> None:
    with _request("write", url) as system:
        if system is None:
            with replacing(_with_parents(url)) as draft:
                shutil.copyfile(source, draft)
        else:
            system.put_file(str(source), url)


def remove(url: str) -> None:
    """Remove one file if it is there. As in a bucket, a folder goes with its last file."""
    with _request("remove", url) as system, contextlib.suppress(FileNotFoundError):
        if system is None:
            Path(url).unlink()
            with contextlib.suppress(OSError):
                Path(url).parent.rmdir()
        else:
            system.rm_file(url)


def _file_info(url: str, info: dict[str, Any]) -> FileInfo:
    return FileInfo(url, info["size"], next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""))


def _with_parents(path: str) -> Path:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def _local_sizes(folder: Path) -> dict[str, int]:
    found = {}
    for file in walk_files(folder):
        with contextlib.suppress(FileNotFoundError):  # another writer's draft, or pruned just now
            found[file.relative_to(folder).as_posix()] = file.stat().st_size
    return found


@contextlib.contextmanager
def _request(verb: str, url: str) -> Iterator[Any]:
    """Yield the URL's file system, or None for a local path, and turn any failure into one message."""
    try:
        yield _file_system(url.partition("://")[0]) if is_url(url) else None
    except RunyardError:
        raise
    except Exception as error:  # each client library has errors of its own, with no common base
        cause: BaseException = error
        if is_web(url) and error.__cause__:  # fsspec calls every failure of a web server "not found"
            cause = error.__cause__
        status = getattr(cause, "status", None) if is_web(url) else None
        if isinstance(cause, FileNotFoundError) or status in (404, 410):
            raise NotFound(f"cannot {verb} {shown(url)}: there is no such file, folder or bucket.") from error
        reason = f"HTTP status {status}" if status else str(cause).replace(url, shown(url))
        raise StorageError(
            f"cannot {verb} {shown(url)}: {reason.rstrip('.') or 'no answer in time'}."
        ) from error


@functools.cache
def _file_system(scheme: str) -> Any:
    """Credentials and endpoints come from each library's own settings, and from fsspec's."""
    import aiohttp
    import fsspec.asyn

    fsspec.asyn.get_loop().set_exception_handler(_ignore_dropped_connections)
    # A limit on silence: one on the whole request would cut off large files.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=_SILENCE_SECONDS)
    if scheme in ("http", "https"):
        options = {"timeout": timeout, "trust_env": True, "headers": {"Accept-Encoding": "identity"}}
        return fsspec.filesystem(scheme, client_kwargs=options)
    if scheme == "s3":
        with _needing("s3fs", "s3", scheme):
            from s3fs import S3FileSystem
        return S3FileSystem(use_listings_cache=False)
    if scheme in ("gs", "gcs"):
        with _needing("gcsfs", "gcs", scheme):
            from gcsfs.core import GCSFileSystem  # the package's default class also probes buckets over gRPC
        logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # or each failure prints a traceback
        return GCSFileSystem(use_listings_cache=False, requests_timeout=timeout)
    raise UserError(f"runyard cannot use {scheme}:// addresses; it knows gs://, s3://, http:// and https://.")


def _ignore_dropped_connections(loop: Any, context: dict[str, Any]) -> None:
    """The request itself reports these, and asyncio would add a traceback for its other half."""
    import aiohttp

    if not isinstance(context.get("exception"), ConnectionError | aiohttp.ClientError):
        loop.default_exception_handler(context)


@contextlib.contextmanager
def _needing(package: str, extra: str, scheme: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise UserError(f"{scheme}:// addresses need {package}: pip install 'runyard[{extra}]'") from None
