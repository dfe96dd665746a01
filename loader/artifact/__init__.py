"""Whole artifacts: open any source into records, and write records to any target. No torch."""
