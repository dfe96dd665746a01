"""One sample, in this new process: python -m benchmarks.sample TASK FOLDER DEVICE URL. Prints JSON.

The clock starts after ``import torch``, and so includes each contender's own imports.
A task is a generator: it sets up, yields, does the timed work, and yields what it made.
"""

import gc
import json
import os
import shutil
import sys
import time
import warnings
from pathlib import Path

import torch

from benchmarks.memory import wake_memory

TASKS = {}


def task(name):
    return lambda function: TASKS.setdefault(name, function)


def ours(function, source, **options):
    def run(folder, device, url):
        yield
        import loader

        if function in ("inspect", "verify"):
            yield getattr(loader, function)(folder / source)
        else:
            yield getattr(loader, function)(
                f"{url}/model" if source == "http" else folder / source, device, **options
            )

    return run


def torch_load(folder, device, _):
    from torch.export.passes import move_to_device_pass

    return move_to_device_pass(torch.export.load(folder / "model.pt2"), device)


def plain(function):
    def run(*args):
        yield
        yield function(*args)

    return run


def second_call(first):
    def run(*args):
        list(first(*args))
        yield from first(*args)

    return run


def safetensors_clone(folder, device, _):
    from safetensors.torch import load_file

    tensors = load_file(folder / "weights.safetensors", device=device)
    return {name: tensor.clone() for name, tensor in tensors.items()} if device == "cpu" else tensors


def safetensors_bfloat16(folder, device, _):
    from safetensors.torch import load_file

    tensors = load_file(folder / "weights.safetensors", device=device)
    return {name: tensor.to(torch.bfloat16) for name, tensor in tensors.items()}


def safetensors_pread(folder, device, _):
    from safetensors.torch import load_file

    return load_file(folder / "weights.safetensors", device=device, backend="pread")


def fastsafetensors(folder, device, _):
    """Its defaults bypass the page cache, and read one file on one thread."""
    os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
    from fastsafetensors import SafeTensorsFileLoader

    reader = SafeTensorsFileLoader(None, f"cuda:{torch.device(device).index or 0}", 2**16, nogds=True)
    reader.add_filenames({0: [str(folder / "weights.safetensors")]})
    buffers = reader.copy_files_to_device(max_copy_block_size=2**27)
    return {key: buffers.get_tensor(key) for key in reader.get_keys()}, buffers, reader


def torch_over_http(folder, device, url):
    from urllib.request import urlretrieve

    urlretrieve(f"{url}/model.pt2", folder / "out" / "model.pt2")
    return torch_load(folder / "out", device, url).module()


TASKS |= {
    "load_module": ours("load_module", "model"),
    "load_module zip": ours("load_module", "model.zip"),
    "load_module pt2": ours("load_module", "model.pt2"),
    "load_module http": ours("load_module", "http"),
    "load_module mmap": ours("load_module", "model", mmap=True),
    "load_module bfloat16": ours("load_module", "model", dtype="bfloat16"),
    "load": ours("load", "model"),
    "load again": second_call(ours("load", "model")),
    "inspect": ours("inspect", "model"),
    "verify": ours("verify", "model"),
    "torch load": plain(torch_load),
    "torch load again": second_call(plain(torch_load)),
    "torch module": plain(lambda *args: torch_load(*args).module()),
    "torch module http": plain(torch_over_http),
    "jit load": plain(lambda folder, device, _: torch.jit.load(folder / "trace.pt", map_location=device)),
    "safetensors": plain(safetensors_clone),
    "safetensors bfloat16": plain(safetensors_bfloat16),
    "safetensors pread": plain(safetensors_pread),
    "fastsafetensors": plain(fastsafetensors),
}


def in_memory(folder, device):
    """A program as export leaves it: all its metadata is there, and dynamo is imported."""
    import loader

    program = loader.load(folder / "model", device)
    program.validate()
    for node in program.graph.nodes:
        node.meta = dict(node.meta)
    # The collection that this has made due is no part of the task.
    gc.collect()
    return program


@task("pinned copy")
def _(folder, device, url):
    """The floor: as many bytes from pinned memory, with nothing to allocate or read."""
    source = torch.randint(256, (2**28,), dtype=torch.uint8).pin_memory()
    target = torch.empty(weight_bytes(folder), dtype=torch.uint8, device=device)
    yield
    yield [part.copy_(source[: len(part)], non_blocking=True) for part in target.split(len(source))]


@task("save")
def _(folder, device, url):
    program = in_memory(folder, device)
    yield
    import loader

    yield loader.save(program, folder / "out" / "model")


def torch_save(program, path):
    torch.export.save(program, path)
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


@task("torch save")
def _(folder, device, url):
    program = in_memory(folder, device)
    yield
    yield torch_save(program, folder / "out" / "model.pt2")


@task("convert")
def _(folder, device, url):
    yield
    import loader

    yield loader.convert(folder / "model.pt2", folder / "out" / "model")


TASKS["torch convert"] = plain(
    lambda folder, *_: torch_save(torch.export.load(folder / "model.pt2"), folder / "out" / "model.pt2")
)


def other(device):
    """Without a GPU, the only other device is meta: the figure is then that of the graph work alone."""
    return "meta" if device == "cpu" else device


@task("move")
def _(folder, device, url):
    program = in_memory(folder, "cpu")
    yield
    import loader

    yield [loader.move(program, other(device))]


@task("torch move")
def _(folder, device, url):
    program = in_memory(folder, "cpu")
    yield
    from torch.export.passes import move_to_device_pass

    yield [move_to_device_pass(program, other(device))]


@task("module.to")
def _(folder, device, url):
    import loader

    module = loader.load_module(folder / "model", "cpu")
    yield
    yield [module.to(other(device))]


def calls(make):
    """The time of a thousand calls of a tiny model, or of twenty of a real one."""

    def run(folder, device, url):
        module, args = make(folder, device, url), arguments(folder, device)
        with torch.no_grad():
            for _ in range(5):
                module(*args)
            gc.collect()
            yield
            for _ in range(1000 if folder.name == "tiny" else 20):
                module(*args)
        yield None

    return run


def relocated(folder, device, url):
    """Recorded on another type of device, so that every rule of relocation has had its say."""
    import loader

    if device == "cpu":
        loader.convert(folder / "model", folder / "out" / "model", "cuda")
    return loader.load_module((folder / "out" if device == "cpu" else folder) / "model", device)


def native(folder, device, url):
    import loader

    return loader.load_module(folder / ("model" if device == "cpu" else "native"))


def exported_in(name, **options):
    def make(folder, device, url):
        import loader

        return loader.load_module(folder / name, device, **options)

    return make


TASKS["call float16 auto"] = calls(exported_in("float16", dtype="auto"))
TASKS["call float32"] = calls(exported_in("float32"))
TASKS["call"] = calls(native)
TASKS["call relocated"] = calls(relocated)
TASKS["torch call"] = calls(lambda *args: torch_load(*args).module())


def arguments(folder, device):
    return [tensor.to(device) for tensor in torch.load(folder / "inputs.pt")]


def resident(field):
    """In bytes, on Linux."""
    status = Path("/proc/self/status")
    return int(status.read_text().split(f"{field}:")[1].split()[0]) * 1024 if status.exists() else 0


def weight_bytes(folder):
    return (folder / "weights.safetensors").stat().st_size


def main(name, folder, device, url):
    warnings.simplefilter("ignore")
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "out").mkdir()
    os.environ["LOADER_CACHE"] = str(folder / "out" / "cache")
    args = arguments(folder, device)
    if name.endswith("bfloat16"):
        args = [arg.bfloat16() if arg.is_floating_point() else arg for arg in args]
    wait = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    steps = TASKS[name](folder, device, url)
    next(steps)
    wait()
    wake_memory(int((2.2 if device == "cpu" else 1.1) * weight_bytes(folder)))
    if before := resident("VmRSS"):
        Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    made = next(steps)
    wait()
    result = {"seconds": time.perf_counter() - start, "memory": resident("VmHWM") - before}
    # TorchScript takes half a minute to optimise that graph at its first call.
    if isinstance(made, torch.nn.Module | torch.export.ExportedProgram) and (name, folder.name) != (
        "jit load",
        "10k",
    ):
        with torch.no_grad():
            (made if isinstance(made, torch.nn.Module) else made.module())(*args)
        wait()
        result["first output"] = time.perf_counter() - start
    print(json.dumps(result), flush=True)
    shutil.rmtree(folder / "out")
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
