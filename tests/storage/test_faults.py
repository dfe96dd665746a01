"""Damage, crashes, full disks and races."""

import errno
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import loader
from tests.support.oracle import ROOT, SECOND_TYPE, assert_same, export

X = torch.ones(3)
TARGETS = ["model", "model.zip"]


def version(number, size=4096):
    """A program whose output tells its version, and is an integer only if both shards are of that version."""
    halves = {f"buffer_{half}": torch.full((size,), number / 2) for half in "ab"}
    return export(lambda s, x: x * (s.buffer_a.mean() + s.buffer_b.mean()), X, **halves)


def version_of(path):
    return loader.load_module(path)(X)[0].item()


def save(program, path, **options):
    loader.save(program, path, max_shard_size=1, **options)


def listing(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def whole(source):
    extras = {}
    program = loader.load(source, extra_files=extras)
    return program.module()(*program.example_inputs[0]), extras, program.graph_module.code


@pytest.mark.parametrize("kind", [*TARGETS, "model.pt2"])
def test_bit_flips_and_truncations(kind, small, tmp_path):
    path, rng = tmp_path / kind, random.Random(0)
    (torch.export.save if kind.endswith("pt2") else loader.save)(small, path, extra_files={"note": "hello"})
    expected, refused = whole(path), 0
    files = {file: file.read_bytes() for file in (path.iterdir() if path.is_dir() else [path])}
    for trial in range(1200):
        file = rng.choice(sorted(files))
        data, position = bytearray(files[file]), rng.randrange(len(files[file]))
        if trial < 1000:
            data[position] ^= 1 << rng.randrange(8)
        file.write_bytes(data if trial < 1000 else data[:position])
        try:
            program = loader.load(path, extra_files=(extras := {}))
        except loader.LoaderError as error:
            assert kind in str(error)
            refused += 1
        else:
            assert (extras, program.graph_module.code) == expected[1:]
            assert_same(program.state_dict, small.state_dict, exact=True)
            assert_same(program.example_inputs, small.example_inputs, exact=True)
        file.write_bytes(files[file])
    assert refused > 600


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html><html>403</html>", "HTML"),
        (lambda data: data[: len(data) // 2], "cut short"),
    ],
)
@pytest.mark.parametrize("member", ["graph.zip", "weights-*"])
def test_what_stands_in_a_members_place_is_named(damage, message, member, small, saved):
    file = next((path := saved(small)).glob(member))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(loader.FormatError, match=f"{file.name} .*{message}"):
        loader.load(path)


def test_a_damaged_tensor_is_named_by_every_reader(small, saved, tmp_path):
    file = next((path := saved(small)).glob("weights-*"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    readers = [
        loader.verify,
        loader.load,
        lambda p: loader.load(p, SECOND_TYPE),
        lambda p: loader.load(p, mmap=True),
        lambda p: loader.convert(p, tmp_path / "out"),
    ]
    for read in readers:
        with pytest.raises(loader.FormatError, match=f"{file.name} is damaged: the tensor 'net.2.bias'"):
            read(path)
    file.unlink()
    with pytest.raises(loader.NotFoundError, match=f"shard is missing.*{file.name}"):
        loader.load(path)


KILLER = """
import os, random, signal, sys, time, torch, loader
from tests.storage.test_faults import save, version, version_of
path, rng = sys.argv[1], random.Random(0)
programs = [version(number, 200_000) for number in (1, 2)]
save(programs[0], path)
for trial in range(50):
    child = os.fork()
    if not child:
        # Half of the kills come at a step of the commit, and half at a random moment.
        steps = iter(range(trial // 2 % 12, -1, -1))
        def die(event, _):
            if trial % 2 and event in ("os.rename", "os.remove", "open") and not next(steps, 1):
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        while True:
            for program in programs:
                save(program, path)
    time.sleep(0.2 if trial % 2 else rng.uniform(0, 0.05))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert version_of(path) in (1, 2)
save(programs[0], path)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", TARGETS)
def test_fifty_kills_lose_nothing_and_the_next_save_clears_up(name, tmp_path):
    subprocess.run(
        [sys.executable, "-c", KILLER, tmp_path / "killed" / name],
        check=True,
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    save(version(1, 200_000), tmp_path / "clean" / name)
    assert listing(tmp_path / "killed").keys() == listing(tmp_path / "clean").keys()


@pytest.mark.parametrize("name", TARGETS)
def test_a_full_disk_leaves_the_old_artifact(name, tmp_path):
    resource = pytest.importorskip("resource")
    save(version(1), tmp_path / name)
    before, limits, program = (
        listing(tmp_path),
        resource.getrlimit(resource.RLIMIT_FSIZE),
        version(2, 3_000_000),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (8_000_000, limits[1]))
    try:
        with pytest.raises(loader.StorageError, match="Cannot write .*too large"):
            save(program, tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert listing(tmp_path) == before


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_an_error_at_each_step_leaves_a_whole_artifact_and_no_litter(name, call, tmp_path, monkeypatch):
    old, new, real = version(1), version(2), getattr(os, call)
    for failing in range(8):
        save(old, tmp_path / name)
        count, calls = len(listing(tmp_path)), iter(range(100))

        def fail_once(*args, failing=failing, calls=calls):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, fail_once)
            try:
                save(new, tmp_path / name)
                allowed = (2,)
            except loader.StorageError:
                allowed = (1, 2)
        assert version_of(tmp_path / name) in allowed
        assert len(listing(tmp_path)) == count


def test_files_that_we_did_not_write_are_left_alone(tmp_path):
    theirs = {"README.md": b"hi", "model.safetensors": b"x", f"weights-{'a' * 32}.safetensors": b"y"}
    for name, data in theirs.items():
        (tmp_path / name).write_bytes(data)
    for number in (1, 2):
        save(version(number), tmp_path, metadata={"note": f'["weights-{"a" * 32}.safetensors",1'})
    assert listing(tmp_path).items() >= theirs.items() and len(listing(tmp_path)) == len(theirs) + 3


@pytest.mark.parametrize(
    ("file", "target"), [("notes", "notes"), ("photos.zip", "photos.zip"), ("model/graph.zip", "model")]
)
def test_an_unrelated_file_at_the_target_is_refused(file, target, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    torch.save({"precious": X}, tmp_path / file)
    before = listing(tmp_path)
    with pytest.raises(loader.StorageError, match=file):
        save(version(1), tmp_path / target)
    assert listing(tmp_path) == before


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
def test_files_follow_the_umask(small, saved):
    old = os.umask(0o027)
    try:
        modes = {file.stat().st_mode & 0o777 for file in (*saved(small).iterdir(), saved(small, "model.zip"))}
    finally:
        os.umask(old)
    assert modes == {0o640}


@pytest.mark.parametrize("name", TARGETS)
def test_two_writers_and_many_readers(name, tmp_path):
    path, programs = tmp_path / name, [version(number) for number in (1, 2, 3)]
    save(programs[0], path)
    with ThreadPoolExecutor(6) as pool:
        writers = [pool.submit(lambda p=p: [save(p, path) for _ in range(25)]) for p in programs[1:]]
        readers = [pool.submit(lambda: {version_of(path) for _ in range(40)}) for _ in range(3)]
        readers.append(pool.submit(lambda: {loader.load(path).module()(X)[0].item() for _ in range(10)}))
    assert all(writer.result() for writer in writers)
    assert set().union(*(reader.result() for reader in readers)) <= {1, 2, 3}
    assert len(listing(tmp_path)) == (4 if name == "model" else 1)


@pytest.mark.parametrize("name", TARGETS)
def test_ctrl_c_leaves_no_thread_and_no_file(name, tmp_path):
    program, path = version(1, 8_000_000), tmp_path / name
    save(program, path)
    before, threads, calls = set(tmp_path.rglob("*")), set(threading.enumerate()), []

    def interrupt(done, total):
        calls.append(done)
        signal.raise_signal(signal.SIGINT)
        time.sleep(5)

    for action in (
        lambda: save(program, path, progress=interrupt),
        lambda: loader.load(path, progress=interrupt),
    ):
        with pytest.raises(KeyboardInterrupt):
            action()
    assert len(calls) == 2
    assert set(tmp_path.rglob("*")) == before and set(threading.enumerate()) <= threads
