"""Rewrite an artifact's records as a forger would, with valid checksums."""

import json
import zipfile


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, files, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def edit(path, change, member="contents.json"):
    """``change`` takes the member's JSON, and alters it in place or returns new bytes."""
    path = path / "graph.zip" if path.is_dir() else path
    files = members(path)
    name = next(name for name in files if name.endswith(member))
    data = json.loads(files[name])
    result = change(data)
    files[name] = result if isinstance(result, bytes) else json.dumps(data, separators=(",", ":")).encode()
    write_zip(path, files)


def places(value, path=()):
    """The path to every item of some JSON, with the item."""
    yield path, value
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield from places(item, (*path, key))


def put(value, path, new):
    for key in path[:-1]:
        value = value[key]
    value[path[-1]] = new
