"""Time loads from loopback servers, beside other clients, and print a table. Linux only.

    python -m benchmarks.remote [--weed PATH] [--only WORD]

The S3 rows need SeaweedFS's ``weed``. Rows whose client (obstore, runai-model-streamer with its -s3 package)
is not installed are left out. Each figure is from a new process with an empty cache, and leaves out imports.
It is the median of three, but torch's slow download is timed once.
"""

import argparse
import contextlib
import importlib
import importlib.util
import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.memory import wake_memory

MIB = 1 << 20
RATE, DELAY = 25e6, 0.02
RANGE, STREAMS = 8 * MIB, 32


def ours(url, _):
    import loader

    return loader.load_module(url, "cpu")


def torch_pt2(url, scratch):
    import torch

    return torch.export.load(urllib.request.urlretrieve(url, scratch / "model.pt2")[0]).module()


def hub_pt2(url, _):
    import huggingface_hub
    import torch

    return torch.export.load(huggingface_hub.hf_hub_download("org/repo", url.rpartition("/")[2])).module()


def boto3_safetensors(url, scratch):
    import boto3
    import safetensors.torch

    boto3.client("s3").download_file(*url.removeprefix("s3://").split("/", 1), str(scratch / "weights"))
    return {key: tensor.clone() for key, tensor in safetensors.torch.load_file(scratch / "weights").items()}


def runai(url, _):
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(url)
        # Its tensors are views of a buffer that it uses again.
        return {key: tensor.clone() for key, tensor in streamer.get_tensors()}


def in_ranges(size, fetch):
    with ThreadPoolExecutor(STREAMS) as pool:
        return list(pool.map(lambda start: fetch(start, min(start + RANGE, size)), range(0, size, RANGE)))


def bare_fsspec(url, _):
    import fsspec

    options = {"config_kwargs": {"max_pool_connections": STREAMS}} if url.startswith("s3") else {}
    fs, path = fsspec.core.url_to_fs(url, **options)
    return in_ranges(fs.size(path), lambda start, stop: fs.cat_file(path, start=start, end=stop))


def bare_obstore(url, _):
    import obstore

    base, _, name = url.rpartition("/")
    store = obstore.store.from_url(base, client_options={"allow_http": True})
    size = obstore.head(store, name)["size"]
    return in_ranges(size, lambda start, stop: obstore.get_range(store, name, start=start, end=stop))


# Each client's function, and what it imports.
OURS = ["loader.api.loading", "loader.storage.downloads", "fsspec.implementations.http", "s3fs"]
HUB = ["huggingface_hub.file_download"]
CLIENTS = {
    "load_module": (ours, OURS + HUB),
    "load_module, no cache": (ours, OURS + HUB),
    "hf_hub_download, torch.export.load": (hub_pt2, ["torch.export.pt2_archive._package", *HUB]),
    "download, torch.export.load": (torch_pt2, ["torch.export.pt2_archive._package"]),
    "boto3, safetensors": (boto3_safetensors, ["boto3", "safetensors.torch"]),
    "runai-model-streamer": (runai, ["runai_model_streamer"]),
    "bytes only, fsspec": (bare_fsspec, ["fsspec.implementations.http", "s3fs"]),
    "bytes only, obstore": (bare_obstore, ["obstore"]),
}


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def sample(client, url, scratch, size):
    function, modules = CLIENTS[client]
    for module in modules:
        importlib.import_module(module)
    # Room for the weights, a file of them, and a peer's buffers.
    wake_memory(3 * int(size) * MIB)
    Path("/proc/self/clear_refs").write_text("5")
    before, began, used = memory("VmRSS"), time.perf_counter(), time.process_time()
    kept = function(url, Path(scratch))
    seconds, used = time.perf_counter() - began, time.process_time() - used
    print(json.dumps([seconds, used, memory("VmHWM") - before]), flush=True)
    del kept


def measure(link, size, client, url, endpoint=""):
    if not importlib.util.find_spec(CLIENTS[client][1][0].partition(".")[0]):
        return
    results = []
    for _ in range(1 if "torch.export.load" in client else 3):
        with tempfile.TemporaryDirectory() as scratch:
            settings = {
                "LOADER_CACHE": scratch,
                "HF_HOME": scratch,
                "LOADER_CACHE_SIZE": "0" if "no cache" in client else "50GB",
                **dict.fromkeys(
                    ("AWS_ENDPOINT_URL", "RUNAI_STREAMER_S3_ENDPOINT", "HF_ENDPOINT"), endpoint or url
                ),
            }
            command = [sys.executable, "-m", "benchmarks.remote", "--sample", client, url, scratch, str(size)]
            printed = subprocess.check_output(command, env=os.environ | settings, timeout=200)
            results.append(json.loads(printed.splitlines()[-1]))
    seconds, used, peaks = zip(*results, strict=True)
    times = f"{statistics.median(seconds):.2f} | {statistics.median(used):.2f}"
    print(f"| {link} | {size} | {client} | {times} | {max(peaks) // MIB - size} |", flush=True)


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as child:
        try:
            yield child
        finally:
            child.kill()


@contextlib.contextmanager
def link(target, rate, delay):
    command = [sys.executable, "-m", "benchmarks.links", target, rate, delay]
    with running(command, stdout=subprocess.PIPE) as child:
        yield f"http://127.0.0.1:{int(child.stdout.readline())}"


@contextlib.contextmanager
def seaweed(weed, folder):
    """Yields the port of an S3 server that has the bucket "models"."""
    import boto3
    from botocore.config import Config

    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        names = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = {name: probe.getsockname()[1] for name, probe in zip(names, probes, strict=True)}
    folder.mkdir()
    command = [weed, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=30"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with running(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL, cwd=folder):
        config = Config(retries={"total_max_attempts": 1}, read_timeout=5)
        s3 = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{ports['s3.port']}", config=config)
        for _ in range(80):
            with contextlib.suppress(Exception):
                s3.create_bucket(Bucket="models")
                break
            time.sleep(0.5)
        yield ports["s3.port"]


def write(folder, size):
    """A model of so many MiB, as an artifact of one shard and as a .pt2. Returns the shard's name."""
    import torch

    import loader

    model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, bias=False) for _ in range(size // 16)])
    program = torch.export.export(model, (torch.ones(1, 2048),))
    loader.save(program, folder / str(size))
    torch.export.save(program, folder / f"{size}.pt2")
    os.sync()
    return next((folder / str(size)).glob("weights-*")).name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weed", default=shutil.which("weed"))
    parser.add_argument("--only", choices=["http", "hub", "s3", "large", "pt2"], action="append")
    parser.add_argument("--sample", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ.update(
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_REGION="us-east-1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
    )
    if arguments.sample:
        return sample(*arguments.sample)
    parts = arguments.only or ["http", "hub", "s3", "large", "pt2"]
    both, bare = ["load_module", "load_module, no cache"], ["bytes only, fsspec", "bytes only, obstore"]
    print(
        "| link | MiB | client | seconds | CPU seconds | MiB beyond the weights |\n|---|---|---|---|---|---|"
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        link(folder, RATE, DELAY) as slow,
        link(folder, 0, 0) as fast,
    ):
        folder = Path(folder)
        shard = write(folder, 512)
        if "http" in parts:
            for name, url in {"HTTP, throttled": slow, "HTTP": fast}.items():
                for client in both:
                    measure(name, 512, client, f"{url}/512")
                for client in bare:
                    measure(name, 512, client, f"{url}/512/{shard}")
        if "hub" in parts:
            for name, url in {"Hub, throttled": slow, "Hub": fast}.items():
                for client in both:
                    measure(name, 512, client, "hf://org/repo/512", url)
                measure(name, 512, "hf_hub_download, torch.export.load", "hf://org/repo/512.pt2", url)
        if "s3" in parts and arguments.weed:
            with seaweed(arguments.weed, folder / "store") as port, link(port, RATE, DELAY) as throttled:
                import loader

                direct, url = f"http://127.0.0.1:{port}", "s3://models/512"
                loader.convert(folder / "512", url, storage_options={"endpoint_url": direct})
                os.sync()
                for client in both:
                    measure("S3, throttled", 512, client, url, throttled)
                for client in ["runai-model-streamer", "boto3, safetensors"]:
                    measure("S3, throttled", 512, client, f"{url}/{shard}", throttled)
                for client in both:
                    measure("S3", 512, client, url, direct)
                for client in bare:
                    measure("S3", 512, client, f"{url}/{shard}", direct)
        if "pt2" in parts:
            measure("HTTP, throttled", 512, "download, torch.export.load", f"{slow}/512.pt2")
        if "large" in parts:
            write(folder, 2048)
            measure("HTTP, throttled", 2048, "load_module", f"{slow}/2048")
            if "pt2" in parts:
                measure("HTTP, throttled", 2048, "download, torch.export.load", f"{slow}/2048.pt2")


if __name__ == "__main__":
    main()
