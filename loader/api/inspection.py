"""``inspect`` and ``verify``. Neither imports torch."""

from loader.artifact.addresses import Location, Options
from loader.artifact.opened import Artifact
from loader.artifact.reading import with_artifact
from loader.report import Report, report
from loader.weights.jobs import Progress


def inspect(source: Location, *, storage_options: Options = None) -> Report:
    """Describe an artifact or a .pt2, without reading its weights."""
    return with_artifact(source, storage_options, report)


def verify(source: Location, *, progress: Progress = None, storage_options: Options = None) -> Report:
    """Check the structure and every checksum, in constant memory. Raises a LoaderError for any fault."""

    def check(artifact: Artifact) -> Report:
        artifact.verify(progress)
        return report(artifact)

    return with_artifact(source, storage_options, check, progress)
