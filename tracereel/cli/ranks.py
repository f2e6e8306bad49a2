"""What the commands that start several ranks have in common."""

import os

from simulator.devices.choice import choose_gpus
from simulator.ranks.place import Place, under_torchrun
from simulator.trace.quantities import counted
from tracereel.cli.terminal import say


def speaks() -> bool:
    """Under torchrun every rank runs the command, and only the first reports."""
    return not under_torchrun() or Place.of_this_process().rank == 0


def gpus_for(device: str, ranks: int, noun: str) -> range:
    """One for each rank on this machine, or none. Says which, and why."""
    choice = choose_gpus(device, int(os.environ["LOCAL_WORLD_SIZE"]) if under_torchrun() else ranks)
    if speaks():
        say(f"{counted(ranks, noun)} on {'GPUs, with NCCL' if choice.gpus else 'the CPU, with gloo'}: {choice.reason}")
    return choice.gpus
