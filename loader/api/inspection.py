"""``inspect`` and ``verify``. Neither imports torch."""

from loader.artifact.addresses import Location, Options
from loader.artifact.opened import Artifact
from loader.artifact.reading import with_artifact
from loader.report import Report, report
from loader.terminal import Progress


def inspect(source: Location, *, storage_options: Options = None) -> Report:
    """Describe an artifact or a .pt2, without reading its weights or importing torch.

    Args:
        source: As for ``load``.
        storage_options: For the client that serves an address.

    Returns:
        Its programs with their inputs and outputs, and its weights by device and dtype.

    Raises:
        StorageError, FormatError: The source cannot be read, or its records are damaged.

    Example:
        >>> [leaf.name for leaf in loader.inspect("model").programs["model"].inputs]
    """
    return with_artifact(source, storage_options, report, partly=True)


def verify(source: Location, *, progress: Progress = None, storage_options: Options = None) -> Report:
    """Check the structure and every checksum, in constant memory and without importing torch.

    Args:
        source: As for ``load``.
        progress: True for a bar on a terminal, or a function of the bytes done and the bytes in all.
        storage_options: For the client that serves an address, such as credentials.

    Returns:
        What ``inspect`` gives.

    Raises:
        StorageError, FormatError: A file is missing or damaged. The message names it.

    Example:
        >>> loader.verify("s3://bucket/model")
    """

    def check(artifact: Artifact) -> Report:
        artifact.verify(progress)
        return report(artifact)

    return with_artifact(source, storage_options, check, progress)
