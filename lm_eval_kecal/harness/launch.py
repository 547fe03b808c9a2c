"""What `torchrun` and `accelerate launch` tell a process. It imports no torch."""

import os


class RankError(RuntimeError):
    """Another process of the run has failed or ended."""


def launched_processes() -> int:
    # A scheduler may set WORLD_SIZE for a process that no launcher started.
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
