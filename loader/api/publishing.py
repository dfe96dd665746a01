"""``push_to_hub``."""

import tempfile
from collections.abc import Callable, Mapping
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loader.api.inspection import inspect, verify
from loader.artifact import addresses, targets
from loader.artifact.addresses import Location, Options
from loader.errors import Option, UsageError, import_extra
from loader.format import codec
from loader.storage.hub import PREFIX, Address
from loader.terminal import Progress

if TYPE_CHECKING:
    from huggingface_hub import HfApi

    from loader.api.saving import Programs

_CARD = "README.md"
_CARD_TEXT = """---
tags:
- pytorch
- torch-export
---

# {repo}

A `torch.export` program with safetensors weights. It loads on any device, without the model's code:

```python
import loader

model = loader.load_module("{address}", map_location="auto")
```

`loader inspect {address}` shows its inputs and outputs.

Install `loader` from a clone of its source. It is not on PyPI, and no package there stands for it.
"""


def push_to_hub(
    source: "Programs | Location",
    repo: str,
    *,
    private: bool | None = None,
    examples: bool = False,
    token: str | None = None,
    commit_message: str = "Publish an exported program",
    progress: Progress = None,
    storage_options: Options = None,
    **save_options: Any,
) -> str:
    """Publish on the Hugging Face Hub, in one commit.

    Args:
        source: What ``save`` takes, or where an artifact or a .pt2 is.
        repo: ``org/repo[@branch][/subfolder]``. It is made if it does not exist.
        private: True makes a new repository private, and refuses one that exists and is public.
        examples: True also publishes the values of the example inputs, which are often real data.
        token: In place of the token that the Hub's client has stored.
        commit_message: The message of the commit.
        progress: As for ``save``.
        storage_options: For the Hub's client, such as ``endpoint``.
        save_options: Further keywords for ``save``, or for ``convert`` if the source is a file.

    Returns:
        The address of the commit, which the loaders take.

    Raises:
        StorageError: The Hub cannot be reached, or denies access.
        UsageError: The repository is public though ``private`` is true, or an option is unknown.

    Example:
        >>> address = loader.push_to_hub(program, "org/model", private=True)
    """
    hub = import_extra("huggingface_hub", "hub")
    options = {**(storage_options or {}), **({"token": token} if token else {})}
    address = Address.parse(PREFIX + repo.removeprefix(PREFIX), options)
    api = hub.HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
    with tempfile.TemporaryDirectory() as staging:
        folder = _staged(source, Path(staging), examples, progress, save_options)
        names = [*targets.if_present(folder / codec.GRAPH, targets.shards_named_by), codec.GRAPH]
        with address.errors("publish to"):
            _prepare(api, address, private)
            parent = api.repo_info(address.repo, repo_type=address.type, revision=address.revision).sha
            present = set(api.list_repo_files(address.repo, repo_type=address.type, revision=parent))
            operations = [hub.CommitOperationAdd(address.child(name).path, folder / name) for name in names]
            operations += map(hub.CommitOperationDelete, _replaced(address.at(parent), names, present))
            if _CARD not in present:
                card = _CARD_TEXT.format(repo=address.repo, address=address)
                operations.append(hub.CommitOperationAdd(_CARD, card.encode()))
            # With the parent given, a commit that raced with another fails instead of deleting its shards.
            commit = api.create_commit(
                address.repo,
                operations,
                commit_message=commit_message,
                repo_type=address.type,
                revision=address.revision,
                parent_commit=parent,
            )
    return str(address.at(commit.oid))


def _prepare(api: "HfApi", address: Address, private: bool | None) -> None:
    """Make the repository and the branch, if they do not exist."""
    # A Space needs an SDK, which is its owner's choice.
    if address.type != "space":
        api.create_repo(address.repo, repo_type=address.type, private=private, exist_ok=True)
    if private and not api.repo_info(address.repo, repo_type=address.type).private:
        raise UsageError(
            f"{address.repo} exists and is public, so nothing was sent. Make it private in its settings, "
            "choose another repository, or leave out ",
            Option("private", True),
            ".",
        )
    if address.revision and not address.revision.startswith("refs/"):
        api.create_branch(address.repo, repo_type=address.type, branch=address.revision, exist_ok=True)


def _replaced(address: Address, names: list[str], present: set[str]) -> list[str]:
    """The paths of the shards that the artifact at this address has, and the new one with these files has not."""
    graph = address.child(codec.GRAPH)
    if graph.path not in present:
        return []
    old = targets.if_present(graph.download(), targets.shards_named_by)
    return sorted(present & {address.child(name).path for name in old if name not in names})


def is_program(source: object) -> bool:
    """Whether it is for ``save``, rather than where an artifact or a .pt2 is."""
    return (
        isinstance(source, Mapping | list | tuple) or hasattr(source, "graph") or hasattr(source, "forward")
    )


def _staged(
    source: Any, staging: Path, examples: bool, progress: Progress, options: Mapping[str, Any]
) -> Path:
    """A folder that holds the artifact, checked or freshly written."""
    from loader.api.conversion import convert
    from loader.api.saving import save

    if is_program(source):
        _check_options(options, save, "a program")
        save(source, staging, examples=examples, progress=progress, **options)
        return staging
    location = addresses.parse(source, "read")
    _check_options(options, convert, "an artifact or a .pt2")
    if isinstance(location, Path) and (location / codec.GRAPH).exists() and not options:
        if examples or not inspect(location).examples:
            verify(location, progress=progress)
            return location
    convert(source, staging, examples=examples, progress=progress, **options)
    return staging


def _check_options(options: Mapping[str, Any], writer: Callable[..., None], source: str) -> None:
    # The first two are the source and the target.
    known = list(signature(writer).parameters)[2:]
    if unknown := [f"{name}=" for name in options if name not in known]:
        raise UsageError(
            f"push_to_hub does not take {', '.join(unknown)} for {source}. It takes the options of "
            f"loader.{writer.__name__}: {', '.join(known)}. For other changes, pass the options to loader.load "
            "or loader.save first, and publish the result."
        )
