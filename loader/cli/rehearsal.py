"""``loader inspect`` with devices or a dtype: the plan of a load, without its weights or its devices."""

from loader import pipeline
from loader.artifact.opened import Artifact
from loader.bridge import operators
from loader.plan import called_by, check, used_devices
from loader.records import has_inferred_values
from loader.variants import select_variants


def rehearse(artifact: Artifact, request: pipeline.Request) -> dict[str, object]:
    """What the plan for these devices would rewrite, and what would block it."""
    keys = pipeline.choose_variants(artifact, artifact.names, request, "program")
    contents = select_variants(artifact.contents, keys)
    needs_values = request.dtype is not None or request.device_map is not None
    if needs_values and any(map(has_inferred_values, contents.programs.values())):
        # A value that the file leaves out is found by calling its operator, which must therefore be admitted.
        check(contents, request.trusted, artifact.torch_version, "file")
    recorded, called = sorted(used_devices(contents)), called_by(contents)
    target = pipeline.target_of(request, recorded)
    plan = pipeline.planned(request, contents, target, artifact.torch_version, "program", artifact.contents)
    unknown = [
        f"{op} is not registered: import its library" for op in sorted(called) if not operators.find(op)
    ]
    return {
        "variants": keys if len(keys) < len(artifact.contents.programs) else {},
        "devices": {device: target(device) for device in recorded},
        "placement": plan.placement or {},
        "dtypes": [
            {"program": name, "old": old, "new": new}
            for name, dtypes in (plan.dtypes or {}).items()
            for old, new in dtypes.items()
        ],
        "memory": plan.memory(),
        "rewrites": [{"rule": rule, "op": op, "count": n} for (rule, op), n in sorted(plan.rewrites.items())],
        "obstacles": plan.obstacles + unknown,
    }
