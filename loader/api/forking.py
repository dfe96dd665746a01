"""``fork``."""

from loader.errors import UsageError
from loader.module.forking import forked
from loader.module.loaded import LoadedModule


def fork(module: LoadedModule) -> LoadedModule:
    """Make a module on the same weights, with its own copy of all that the graphs write to, such as a cache.

    Args:
        module: What ``load_module`` returned, or another fork. The copy starts from its present state.

    Returns:
        A module that can be called beside the argument, also from another thread.

    Raises:
        UsageError: The argument is not a loaded module, or one of its layers has been given another ``forward``.

    Example:
        >>> conversations = [loader.fork(model) for _ in range(8)]
    """
    if not isinstance(module, LoadedModule):
        raise UsageError(f"fork takes what load_module returns, and got {type(module).__name__}.")
    return forked(module)
