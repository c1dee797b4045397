"""The error that ends in a message rather than a traceback."""


class BadInput(Exception):
    """The user asked for something that cannot be done. The exit status is 2."""
