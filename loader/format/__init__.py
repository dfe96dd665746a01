"""Records to and from bytes, and the checks that a stranger's file must pass. No torch."""
