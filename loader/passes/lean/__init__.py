"""Passes that spare a call the work that cannot change its results. They go by what one real call showed."""
