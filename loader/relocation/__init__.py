"""Rewrite a program's records so that it computes the same on other devices. No torch."""
