"""The pass that moves programs between devices. rules.py holds its table."""
