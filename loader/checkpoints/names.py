"""Pair a program's names for its weights with the keys of a checkpoint. No torch."""

import re
from collections import Counter
from collections.abc import Collection

# DataParallel and DistributedDataParallel add the first, and torch.compile the second.
_WRAPPER = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")
_MOST_PREFIXES = 16


def keys_for(names: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """The key for each name that has one."""
    exact = {name: name for name in names if name in keys}
    if len(exact) == len(names):
        return exact
    own, theirs = _unwrapped(names), _unwrapped(keys)
    unwrapped = {own[name]: theirs[key] for name, key in _without_head(own, theirs).items()}
    return unwrapped if len(unwrapped) > len(exact) else exact


def _unwrapped(names: Collection[str]) -> dict[str, str]:
    """Each name by its form without wrappers. A submodule called ``module`` stays where it tells two apart."""
    short = {name: name for name in names}
    while short and all(_WRAPPER.match(name) for name in short.values()):
        shorter = {name: rest.partition(".")[2] for name, rest in short.items()}
        if len(set(shorter.values())) < len(short):
            break
        short = shorter
    bare = {name: _WRAPPER.sub("", name) for name in names}
    counts = Counter(bare.values())
    return {bare[name] if counts[bare[name]] == 1 else short[name]: name for name in names}


def _without_head(names: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """A task head puts a prefix before a model's names, which the model's own checkpoint lacks."""
    exact = {name: name for name in names if name in keys}
    if exact:
        return exact
    prefixes = {
        name[: dot.end()] for name in names for dot in re.finditer(r"\.", name) if name[dot.end() :] in keys
    }
    if not 0 < len(prefixes) <= _MOST_PREFIXES:
        return {}
    options = []
    for prefix in prefixes:
        stripped = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        options.append({name: key for name, key in stripped.items() if key in keys})
    best, *others = sorted(options, key=len, reverse=True)
    return {} if others and len(others[0]) == len(best) else best
