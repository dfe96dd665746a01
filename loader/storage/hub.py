"""Addresses on the Hugging Face Hub, served by its own client: its cache, token and offline mode."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

from loader.errors import NotFoundError, StorageError, UsageError, import_extra
from loader.storage.faults import network_errors, redact

PREFIX = "hf://"
_TYPES = ("model", "dataset", "space", "kernel")
_SPECIAL_REVISION = r"refs/(?:pr/\d+|convert/[\w.-]+)"
_ADDRESS = re.compile(
    rf"hf://(?:(?P<type>{'|'.join(_TYPES)})s/|(?!(?:{'|'.join(_TYPES)}|bucket)s/))(?P<repo>[\w.-]+/[\w.-]+)"
    rf"(?:@(?P<revision>{_SPECIAL_REVISION}|[^/]+))?(?:/(?P<path>.*))?"
)
_HASH = re.compile(r"[0-9a-f]{40,64}")
_OF_HEADERS = {"token", "library_name", "library_version", "user_agent", "headers"}
_PLAIN_OPTIONS = _OF_HEADERS | {"endpoint", "cache_dir", "etag_timeout", "local_files_only"}


@dataclass(frozen=True)
class Description:
    """What the Hub says about a file."""

    commit: str
    size: int
    blob: Path
    """Its place in the client's cache, which is named by its hash."""
    is_on_xet: bool
    """The client would download it from there, in parallel."""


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

    def has_plain_options(self) -> bool:
        """Whether none, such as ``local_dir``, asks for something that only a download by the client does."""
        return self.options.keys() <= _PLAIN_OPTIONS

    def url(self) -> str:
        return import_extra("huggingface_hub", "hub").hf_hub_url(
            self.repo,
            self.path,
            repo_type=self.type,
            revision=self.revision,
            endpoint=self.options.get("endpoint"),
        )

    def headers(self) -> dict[str, str]:
        given = {name: self.options[name] for name in self.options.keys() & _OF_HEADERS}
        return import_extra("huggingface_hub.utils", "hub").build_hf_headers(**given)

    def describe(self) -> Description | None:
        """None if the Hub lacks the file, or tells too little. A StorageError if it cannot be asked."""
        hub = import_extra("huggingface_hub", "hub")
        settings, errors = (
            import_extra(f"huggingface_hub.{part}", "hub") for part in ("constants", "errors")
        )
        if self.options.get("local_files_only"):
            raise StorageError(f"Cannot ask for {self}: local_files_only is set.")
        with network_errors("read", str(self)):
            try:
                found = hub.get_hf_file_metadata(
                    self.url(),
                    token=self.options.get("token"),
                    headers=self.headers(),
                    timeout=self.options.get("etag_timeout", settings.HF_HUB_ETAG_TIMEOUT),
                )
            except (errors.EntryNotFoundError, errors.RevisionNotFoundError):
                return None
        if not (
            found.size and _HASH.fullmatch(found.etag or "") and _HASH.fullmatch(found.commit_hash or "")
        ):
            return None
        cache = Path(self.options.get("cache_dir") or settings.HF_HUB_CACHE).expanduser()
        blob = cache / f"{self.type}s--{self.repo.replace('/', '--')}" / "blobs" / found.etag
        has_xet = not settings.HF_HUB_DISABLE_XET and find_spec("hf_xet") is not None
        return Description(found.commit_hash, found.size, blob, has_xet and found.xet_file_data is not None)

    def _noted(self) -> object:
        return import_extra("huggingface_hub", "hub").try_to_load_from_cache(
            self.repo, self.path, self.options.get("cache_dir"), self.revision, self.type
        )

    def is_cached(self) -> bool:
        """Whether the client's cache has the file, from the commit that it last saw for this revision."""
        return isinstance(self._noted(), str)

    def is_cached_for_good(self) -> bool:
        """A commit never changes, so the Hub need not be asked."""
        return _HASH.fullmatch(self.revision or "") is not None and self.is_cached()

    def is_known_to_be_absent(self) -> bool:
        """The client's cache notes the files that a commit lacks."""
        return self._noted() is not None and not self.is_cached()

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
