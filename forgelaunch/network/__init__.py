"""Interfaces, the choice between them, and the checks that prove it."""
