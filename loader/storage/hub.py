"""Addresses on the Hugging Face Hub, served by its own client: its cache, token and offline mode."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from loader.errors import NotFoundError, StorageError, UsageError, import_extra
from loader.storage.files import File
from loader.storage.folders import Folder, open_paths
from loader.storage.remote import network_errors, redact

PREFIX = "hf://"
_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/(?:pr/\d+|convert/\w+)|[^/]+))?(?:/(.*))?")


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None
    path: str
    options: Mapping[str, Any]

    @classmethod
    def parse(cls, url: str, options: Mapping[str, Any] | None) -> "Address":
        match = _ADDRESS.fullmatch(url)
        if not match or ".." in (match[3] or "").split("/"):
            raise UsageError(
                f"{redact(url)} is not a Hub address. Write hf://org/repo[@revision][/subfolder]."
            )
        return cls(match[1], match[2] and unquote(match[2]), (match[3] or "").strip("/"), options or {})

    def __str__(self) -> str:
        return f"{PREFIX}{self.repo}{f'@{self.revision}' if self.revision else ''}/{self.path}".rstrip("/")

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
        with self.errors("download"):
            return Path(hub.hf_hub_download(self.repo, self.path, revision=self.revision, **self.options))

    def at(self, revision: str) -> "Address":
        return replace(self, revision=revision)

    def pinned(self, download: Path) -> "Address":
        """This address at the commit that a download came from: the cache names its snapshot by it."""
        return self.at(download.parents[self.path.count("/")].name)


class HubFolder(Folder):
    """The files beside a graph archive, from the same commit."""

    def __init__(self, graph: Address, stack: ExitStack) -> None:
        self._graph, self._stack = graph, stack
        self._paths: dict[str, Path] = {}

    def open(self, names: Sequence[str]) -> list[File]:
        addresses = {name: self._graph.child(name, sibling=True) for name in names}
        # One after another, on this thread: the client has its own parallelism, and stops only for Ctrl-C here.
        self._paths |= {name: address.download() for name, address in addresses.items()}
        return open_paths(
            [self._paths[name] for name in names], list(map(str, addresses.values())), self._stack
        )

    def forget(self) -> None:
        for path in self._paths.values():
            with suppress(OSError):
                path.resolve().unlink()
                path.unlink()
