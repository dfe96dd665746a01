"""Spread a program over devices by its modules."""
