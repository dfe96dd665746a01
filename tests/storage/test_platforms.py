"""Windows, macOS and limited mounts, as mocks of their rules."""

import contextlib
import errno
import gc
import os
import stat
import sys
import tempfile
from pathlib import Path

import pytest

import loader
from loader.cli.commands import app
from tests.storage.test_faults import TARGETS, X, listing, save, version, version_of
from tests.support.servers import serve_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the mocks read /proc")


def in_use():
    """The paths that this process has open or mapped."""
    paths = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            paths.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return paths


@pytest.fixture
def windows(monkeypatch, tmp_path_factory):
    """A file that is open or mapped cannot be renamed, replaced or deleted. Gives the temporary folder."""

    def guarded(real):
        def call(*paths, dir_fd=None):
            folder = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
            paths = [os.path.abspath(os.path.join(folder, path)) for path in paths]
            if in_use().intersection(paths):
                raise PermissionError(errno.EACCES, "The file is being used by another process")
            return real(*paths)

        return call

    for name in ("replace", "rename", "unlink", "remove"):
        call = guarded(getattr(os, name))
        monkeypatch.setattr(os, name, call)
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    return temporary


@pytest.mark.parametrize("how", [loader.load, loader.load_module])
def test_saving_over_a_mapped_folder_works_and_a_later_save_clears_up(how, windows, tmp_path):
    path, clean = tmp_path / "model", tmp_path / "clean"
    save(version(1), path)
    held = how(path, mmap=True)
    for number in (1, 2, 3):
        save(version(number), path, metadata={"saved": "again"})
        assert version_of(path) == number
    assert len(list(path.glob("weights-*"))) == 4
    assert (held.module() if how is loader.load else held)(X)[0] == 1
    del held
    gc.collect()
    for folder in (path, clean):
        save(version(3), folder)
    assert listing(path).keys() == listing(clean).keys()


@pytest.mark.parametrize("name", TARGETS)
def test_convert_in_place(name, windows, tmp_path):
    save(version(1), tmp_path / "converted" / name)
    for folder in ("clean", "converted"):
        loader.convert(tmp_path / "converted" / name, tmp_path / folder / name)
    assert listing(tmp_path / "converted") == listing(tmp_path / "clean")
    assert version_of(tmp_path / "converted" / name) == 1


@pytest.mark.parametrize(("target", "busy"), [("model", "model/graph.zip"), ("model.zip", "model.zip")])
def test_a_busy_file_is_named_and_nothing_changes(target, busy, windows, tmp_path):
    save(version(1), tmp_path / target)
    before = listing(tmp_path)
    with (tmp_path / busy).open("rb"), pytest.raises(loader.StorageError, match=f"{busy}: .*open or mapped"):
        save(version(2), tmp_path / target)
    assert listing(tmp_path) == before


@pytest.mark.servers
@pytest.mark.parametrize("dated", [False, True])
@pytest.mark.parametrize("name", TARGETS)
def test_mapping_from_a_url(name, dated, windows, tmp_path):
    pytest.importorskip("aiohttp")
    cache, held = Path(os.environ["LOADER_CACHE"]), []
    with serve_folder(tmp_path) as server:
        for number in (1, 2):
            save(version(number), tmp_path / name)
            # A file with a date that is not yet past is not cached.
            date = (1e9 if dated else 4e9) + number
            os.utime(tmp_path / name, (date, date))
            held.append(loader.load(f"{server.url}/{name}", mmap=True))
            assert [program.module()(X)[0] for program in held] == [1, 2][:number]
        held.clear()
        gc.collect()
        assert version_of(f"{server.url}/{name}") == 2
    app(["cache", "clear"], standalone_mode=False)
    assert not list(cache.glob("*/*"))
    assert not list(windows.iterdir())


@pytest.mark.servers
@pytest.mark.parametrize("mmap", [False, True])
def test_a_damaged_copy_of_a_url_leaves_the_cache(mmap, windows, tmp_path):
    pytest.importorskip("aiohttp")
    save(version(1), tmp_path / "model")
    with serve_folder(tmp_path) as server:
        server.fault = "zeros"
        with pytest.raises(loader.FormatError, match="checksum"):
            loader.load_module(f"{server.url}/model", mmap=mmap)
        server.fault = None
        gc.collect()
        assert loader.load_module(f"{server.url}/model", mmap=mmap)(X)[0] == 1


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("code", [errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
def test_a_mount_without_chmod_or_fsync_of_a_folder(code, name, tmp_path, monkeypatch):
    programs, fsync = [version(1), version(2)], os.fsync

    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: refuse() if is_folder(descriptor) else fsync(descriptor)
    )
    for number, program in enumerate(programs, 1):
        save(program, tmp_path / "new" / name)
        assert version_of(tmp_path / "new" / name) == number


def test_a_disk_that_fails_to_sync_a_folder_is_reported(tmp_path, monkeypatch):
    def fsync(descriptor):
        if is_folder(descriptor):
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(loader.StorageError, match="Input/output"):
        save(version(1), tmp_path)


@pytest.mark.parametrize("supported", [True, False])
def test_macos_flushes_the_drive_where_it_can(supported, tmp_path, monkeypatch):
    import fcntl

    program, flushed = version(1), {"full": set(), "plain": set()}

    def full(descriptor, command):
        assert command == 51
        if not supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")
        flushed["full"].add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full)
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed["plain"].add(os.fstat(descriptor).st_ino))
    save(program, tmp_path)
    assert flushed["full" if supported else "plain"] >= {
        p.stat().st_ino for p in (tmp_path, *tmp_path.iterdir())
    }
