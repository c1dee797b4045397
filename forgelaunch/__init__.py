"""A launcher for distributed PyTorch. Training code wants `forgelaunch.dist`."""

__version__ = "0.1.0"
