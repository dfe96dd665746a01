"""The public functions, each a composition of the other parts."""
