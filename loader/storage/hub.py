"""Addresses on the Hugging Face Hub, served by its own client: its cache, token and offline mode."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

from msgspec import structs

from loader.errors import NotFoundError, StorageError, UsageError, import_extra
from loader.storage.faults import network_errors, redact
from loader.storage.files import File
from loader.storage.folders import Folder, open_paths

PREFIX = "hf://"
_TYPES = ("model", "dataset", "space", "kernel")
_SPECIAL_REVISION = r"refs/(?:pr/\d+|convert/[\w.-]+)"
_ADDRESS = re.compile(
    rf"hf://(?:(?P<type>{'|'.join(_TYPES)})s/|(?!(?:{'|'.join(_TYPES)}|bucket)s/))(?P<repo>[\w.-]+/[\w.-]+)"
    rf"(?:@(?P<revision>{_SPECIAL_REVISION}|[^/]+))?(?:/(?P<path>.*))?"
)


@dataclass(frozen=True)
class Address:
    repo: str
    type: str
    revision: str | None
    path: str
    options: Mapping[str, Any]

    @classmethod
    def parse(cls, url: str, options: Mapping[str, Any] | None) -> "Address":
        match = _ADDRESS.fullmatch(url)
        if not match or ".." in (match["path"] or "").split("/"):
            raise UsageError(
                f"{redact(url)} is not a Hub address. Write hf://[datasets/]org/repo[@revision][/subfolder]."
            )
        rest = dict(options or {})

        def either(name: str, written: str | None) -> str | None:
            given = rest.pop(name, None)
            if given and written and given != written:
                raise UsageError(
                    f"{redact(url)} has the {name} {written!r}, and storage_options has {given!r}."
                )
            return written or given

        kind = either("repo_type", match["type"]) or "model"
        revision = either("revision", match["revision"] and unquote(match["revision"]))
        path = f"{rest.pop('subfolder', None) or ''}/{match['path'] or ''}".strip("/")
        return cls(match["repo"], kind, revision, path, rest)

    def __str__(self) -> str:
        kind = "" if self.type == "model" else f"{self.type}s/"
        revision = self.revision or ""
        if not re.fullmatch(_SPECIAL_REVISION, revision):
            revision = quote(revision, safe="")
        return f"{PREFIX}{kind}{self.repo}{revision and '@'}{revision}/{self.path}".rstrip("/")

    def child(self, name: str, sibling: bool = False) -> "Address":
        path = PurePosixPath(self.path)
        return replace(self, path=str((path.parent if sibling else path) / name))

    @contextmanager
    def errors(self, action: str) -> Iterator[None]:
        errors = import_extra("huggingface_hub.errors", "hub")
        with network_errors(action, str(self)):
            try:
                yield
            except errors.LocalEntryNotFoundError:
                raise StorageError(
                    f"Cannot {action} {self}: it is not in the Hub's cache, and the Hub is out of reach, "
                    "denies access or is switched off by HF_HUB_OFFLINE."
                ) from None
            except errors.GatedRepoError:
                raise PermissionError from None
            except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
                raise StorageError(
                    f"Cannot {action} {self}: the repository or revision was not found. "
                    "Check the address, and run `hf auth login` if it is private."
                ) from None
            except errors.EntryNotFoundError:
                raise NotFoundError(
                    f"Cannot {action} {self}: it was not found (404). Check the address."
                ) from None

    def download(self) -> Path:
        hub = import_extra("huggingface_hub", "hub")
        errors = import_extra("huggingface_hub.errors", "hub")
        with self.errors("download"):
            try:
                return Path(
                    hub.hf_hub_download(
                        self.repo, self.path, repo_type=self.type, revision=self.revision, **self.options
                    )
                )
            except errors.LocalEntryNotFoundError:
                if self.is_known_to_be_absent():
                    raise FileNotFoundError(self.path) from None
                raise

    def is_known_to_be_absent(self) -> bool:
        """The client's cache notes the files that a commit lacks."""
        noted = import_extra("huggingface_hub", "hub").try_to_load_from_cache(
            self.repo, self.path, self.options.get("cache_dir"), self.revision, self.type
        )
        return noted is not None and not isinstance(noted, str)

    def at(self, revision: str) -> "Address":
        return replace(self, revision=revision)

    def pinned(self, download: Path) -> "Address":
        """This address at the commit that a download came from."""
        root = download.parents[self.path.count("/")]
        if not self.options.get("local_dir"):
            # The cache names its snapshots by their commits.
            return self.at(root.name)
        try:
            note = root / ".cache" / "huggingface" / "download" / f"{self.path}.metadata"
            return self.at(note.read_text("utf-8").partition("\n")[0])
        except OSError:
            return self


class HubFolder(Folder):
    """The files beside one, from the same commit."""

    def __init__(self, first: Address, stack: ExitStack) -> None:
        self._first = first
        self._damaged: set[Path] = set()
        # Windows does not remove a file that is open, so this comes after they are closed.
        stack.callback(self._remove_damaged)
        self._stack = stack.enter_context(ExitStack())

    @classmethod
    def around(cls, address: Address, stack: ExitStack) -> tuple["HubFolder", File]:
        path = address.download()
        folder = cls(address.pinned(path), stack)
        return folder, folder._open([path], [address])[0]

    def open(self, names: Sequence[str]) -> list[File]:
        addresses = [self._first.child(name, sibling=True) for name in names]
        # One after another, on this thread: the client has its own parallelism, and stops only for Ctrl-C here.
        return self._open([address.download() for address in addresses], addresses)

    archives = open

    def present(self, names: Sequence[str]) -> dict[str, File]:
        found = {}
        for name in names:
            if not self._first.child(name, sibling=True).is_known_to_be_absent():
                with suppress(NotFoundError):
                    [found[name]] = self.open([name])
        return found

    def _open(self, paths: Sequence[Path], addresses: Sequence[Address]) -> list[File]:
        files = open_paths(paths, list(map(str, addresses)), self._stack)
        return [
            structs.replace(file, discard=partial(self._damaged.add, path))
            for file, path in zip(files, paths, strict=True)
        ]

    def _remove_damaged(self) -> None:
        for path in self._damaged:
            with suppress(OSError):
                path.resolve().unlink()
                path.unlink()
