"""The commands. Those that need torch import it when they run."""

import atexit
import gc
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from loader.api import inspection
from loader.artifact.opened import Artifact
from loader.artifact.reading import with_artifact
from loader.cli import cache, display, options
from loader.cli.options import Device, DeviceMap, Dtype, Imports, MaxMemory, Source, Trusted
from loader.cli.reporting import Json, reporting
from loader.collector import paused_gc
from loader.errors import LoaderError
from loader.format import allowlist
from loader.format.printing import graph_lines
from loader.report import report
from loader.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(VERSION)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Inspect, check, convert and run torch.export programs, on any device."""


@app.command()
def inspect(
    source: Source,
    graph: Annotated[bool, typer.Option("--graph", help="Print the graph too.")] = False,
    device: Device = None,
    device_map: DeviceMap = None,
    max_memory: MaxMemory = None,
    dtype: Dtype = None,
    trusted: Trusted = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Describe a program without reading its weights. With devices or a dtype, try its relocation."""

    def describe(artifact: Artifact) -> dict[str, Any]:
        found = asdict(report(artifact))
        for name, program in artifact.contents.programs.items():
            shown = found["programs"][name]
            shown["untrusted"] = [
                op for op in shown["untrusted"] if not allowlist.is_trusted(op, trusted or ())
            ]
            if graph:
                shown["graph"] = list(graph_lines(program, program.graph, name))
        if device or device_map or max_memory or dtype:
            from loader.cli.rehearsal import rehearse
            from loader.pipeline import Request

            request = Request(
                options.map_location(device),
                trusted=trusted,
                dtype=dtype,
                device_map=options.device_map(device_map),
                max_memory=options.max_memory(max_memory),
            )
            found["relocation"] = rehearse(artifact, request)
        return found

    with reporting(as_json):
        options.import_modules(imports)
        found = with_artifact(source, None, describe, partly=True)
    display.json(found) if as_json else display.report(found)
    if "relocation" in found and found["relocation"]["obstacles"]:
        raise typer.Exit(1)


@app.command()
def verify(source: Source, as_json: Json = False) -> None:
    """Check the structure and every checksum."""
    with reporting(as_json):
        found = asdict(inspection.verify(source, progress=True))
    display.json({"ok": True, **found}) if as_json else display.verified(found)


@app.command()
def convert(
    source: Source,
    target: Annotated[str, typer.Argument(help="A folder, a .zip, a .pt2 or a URL.")],
    device: Device = None,
    device_map: DeviceMap = None,
    max_memory: MaxMemory = None,
    dtype: Dtype = None,
    max_shard_size: Annotated[str, typer.Option(metavar="SIZE", help="Such as 500MB or 2GiB.")] = "5GB",
    examples: Annotated[bool, typer.Option(help="Keep the values of the example inputs.")] = True,
    trusted: Trusted = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Write a program in another form, or for other devices. No GPU is needed."""
    with reporting(as_json):
        from loader.api import conversion
        from loader.storage.faults import redact

        options.import_modules(imports)
        conversion.convert(
            source,
            target,
            options.map_location(device),
            dtype=dtype,
            device_map=options.device_map(device_map),
            max_memory=options.max_memory(max_memory),
            examples=examples,
            max_shard_size=max_shard_size,
            trusted=trusted,
            progress=True,
        )
    shown = redact(target) if "://" in target else target
    display.json({"target": shown}) if as_json else display.line(f"Wrote {shown}")


@app.command()
def run(
    source: Source,
    device: Device = None,
    device_map: DeviceMap = None,
    max_memory: MaxMemory = None,
    dtype: Dtype = None,
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Safetensors or .npz, keyed by the inputs' names; or .npy."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the outputs here, as safetensors.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The program, if there are several.")] = None,
    weights: Annotated[str | None, typer.Option(metavar="PATH", help="A checkpoint to use instead.")] = None,
    strict: Annotated[bool, typer.Option(help="Refuse --weights with names that the program lacks.")] = True,
    trusted: Trusted = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Run a program on its stored example inputs, or on yours."""
    with reporting(as_json):
        from loader import running
        from loader.cli import tensors
        from loader.pipeline import Request

        options.import_modules(imports)
        if output:
            tensors.check_output(output, source, weights, inputs)
        given = tensors.read(inputs) if inputs else None
        request = Request(
            options.map_location(device),
            name=name,
            weights=weights,
            strict=strict,
            trusted=trusted,
            progress=True,
            dtype=dtype,
            device_map=options.device_map(device_map),
            max_memory=options.max_memory(max_memory),
        )
        harness = running.load_harness(source, request, with_examples=not inputs)
        if given is not None:
            given = tensors.named(given, list(harness.dtypes))
            if dtype:
                given = {key: harness.in_own_dtype(key, tensor) for key, tensor in given.items()}
        try:
            results = harness(given)
        except LoaderError:
            raise
        except Exception as error:
            raise LoaderError(f"The program failed: {error}") from error
        if output:
            tensors.write(results, output)
    summaries = [tensors.summary(*item) for item in results.items()]
    display.json({"outputs": summaries}) if as_json else display.outputs(summaries)


@app.command()
def push(
    source: Source,
    repo: Annotated[str, typer.Argument(help="On the Hub: org/repo, then @branch or /subfolder if wanted.")],
    private: Annotated[
        bool, typer.Option("--private", help="Make a new repository private, and refuse a public one.")
    ] = False,
    examples: Annotated[bool, typer.Option(help="Publish the values of the example inputs too.")] = False,
    message: Annotated[str, typer.Option(help="The commit message.")] = "Publish an exported program",
    as_json: Json = False,
) -> None:
    """Publish on the Hugging Face Hub, in one commit."""
    with reporting(as_json):
        from loader.api.publishing import push_to_hub

        address = push_to_hub(
            source, repo, private=private or None, examples=examples, commit_message=message, progress=True
        )
    display.json({"address": address}) if as_json else display.line(f"Published {address}")


app.add_typer(cache.app, name="cache")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Searching torch's objects for garbage, as it is imported and again at exit, would take a third of a command.
    atexit.register(gc.freeze)
    with paused_gc():
        app(prog_name="loader")
