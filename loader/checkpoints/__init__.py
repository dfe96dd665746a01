"""The ``weights=`` argument, as sources of weights."""
