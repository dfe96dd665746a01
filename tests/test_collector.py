"""The garbage collector's pause keeps the caller's settings, and covers no I/O."""

import gc
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import loader
from loader.collector import paused_gc


def settings():
    return gc.isenabled(), gc.get_threshold()


@pytest.fixture(autouse=True)
def usual():
    before = settings()
    yield before
    gc.enable()
    gc.set_threshold(*before[1])


def test_a_pause_spares_collections():
    def collections():
        before = gc.get_stats()[0]["collections"]
        kept = [[] for _ in range(50_000)]
        return kept and gc.get_stats()[0]["collections"] - before

    paused = paused_gc()(collections)
    assert (paused(), paused()) == (0, 0) and collections() > 0


def test_the_pauses_of_two_threads_overlap(usual):
    entered, left = threading.Event(), threading.Event()

    @paused_gc()
    def second():
        entered.set()
        left.wait()

    thread = threading.Thread(target=second)
    with paused_gc():
        thread.start()
        entered.wait()
    left.set()
    thread.join()
    assert settings() == usual


def test_what_the_caller_sets_during_a_pause_is_kept():
    with paused_gc():
        gc.disable()
        gc.set_threshold(123, 4, 5)
    assert settings()[0] is False and settings()[1][:2] == (123, 4)


@pytest.mark.parametrize("enabled", [True, False])
def test_many_threads(enabled, small, saved):
    path = saved(small)
    gc.enable() if enabled else gc.disable()
    before = settings()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(loader.load_module, [path] * 100))
    assert settings() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_inherit_a_pause(usual):
    with paused_gc():
        if not (child := os.fork()):
            os._exit(settings() != usual)
    assert os.waitpid(child, 0)[1] == 0


def test_it_runs_while_an_artifact_is_written_or_comes_through_a_pipe(small, tmp_path, usual):
    seen = set()

    class Pipe(io.BytesIO):
        def seekable(self):
            return False

        def read(self, size):
            seen.add(settings())
            return super().read(size)

    loader.save(small, tmp_path / "a.zip", progress=lambda *_: seen.add(settings()))
    loader.load(Pipe((tmp_path / "a.zip").read_bytes()))
    assert seen == {usual}


@pytest.mark.parametrize("read", [loader.load, loader.load_module, loader.verify])
def test_it_runs_while_weights_are_awaited(read, small, saved, usual):
    seen = set()
    read(saved(small), progress=lambda *_: seen.add(settings()))
    assert seen == {usual}
