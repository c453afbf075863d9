"""The `gpucomm` command. Start at `main.py`; only a command's own module imports torch."""


class UsageError(Exception):
    """What was asked for cannot be done. The message is one line."""
