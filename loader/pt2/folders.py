"""Open a folder that transformers' DynamoExporter wrote: a .pt2 for each component, a list of them, and configs."""

import re
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from loader.artifact.opened import Artifact
from loader.errors import FormatError, NotFoundError, UnsupportedError, printable
from loader.format import codec, limits
from loader.pt2.opening import open_components
from loader.storage.files import File
from loader.storage.folders import Beside
from loader.storage.zips import ZipReader

_CONFIGS = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)
"""What the exporter, a tokenizer and a processor write. A web server cannot list a folder, so these are asked for."""
_FILE_NAME = re.compile(r"[^/\\:\0]{1,250}\.pt2")


class _Metadata(Struct):
    packages: dict[str, str] = {}


class _Component(Struct):
    file: str
    metadata: _Metadata | None = None


class _Listing(Struct):
    export_format: str
    components: dict[str, _Component]


def open_export(listing: File, folder: Beside, unzip: Callable[[File], ZipReader]) -> Artifact:
    """``listing`` is the folder's export.json."""
    listing_name = listing.name.replace("\\", "/").rpartition("/")[2]
    components = _components(listing)
    try:
        files = folder.archives([component.file for component in components.values()])
    except NotFoundError as error:
        raise NotFoundError(f"A component is missing. {error} Copy the whole folder again.") from None
    label = listing.name.removesuffix(listing_name).rstrip("/\\") or listing.name
    artifact = open_components(label, dict(zip(components, map(unzip, files), strict=True)))
    configs: Mapping[str, File] = {listing_name: listing, **folder.present(_CONFIGS)}

    def read_extra(name: str) -> bytes:
        return (
            _whole(configs[name], limits.EXTRA_FILE_BYTES) if name in configs else artifact.read_extra(name)
        )

    metadata = next(iter(components.values())).metadata or _Metadata()
    manifest = replace(
        artifact.manifest,
        producer=metadata.packages | artifact.manifest.producer,
        extra_files=tuple(dict.fromkeys([*configs, *artifact.manifest.extra_files])),
    )
    return replace(artifact, manifest=manifest, read_extra=read_extra)


def _whole(file: File, limit: int) -> bytes:
    limits.check(file.size, limit, f"The size of {printable(file.name)} in bytes")
    return file.read(0, file.size)


def _components(file: File) -> dict[str, _Component]:
    name = printable(file.name)
    with file.suspected():
        listing = codec.decode(_whole(file, limits.JSON_BYTES), _Listing, name)
    if listing.export_format != "dynamo":
        raise UnsupportedError(
            f"{name} lists an export in the format {listing.export_format[:50]!r}, which holds no torch.export "
            "program. Export the model with transformers' DynamoExporter."
        )
    names = [component.file for component in listing.components.values()]
    if not names or len(set(names)) < len(names) or not all(map(_FILE_NAME.fullmatch, names)):
        raise FormatError(
            f"{name} must name a .pt2 of its own for each component, in the same folder, and names "
            f"{printable(names)[:300]}. Export the model again."
        )
    return listing.components
