"""Checks the core on a GPU, then times the table of speeds there, with the paper's batches too.

python -m experiments.accelerator --out=gpu

Run from a clone, it needs only jax, flax, optax, chex and, for the peers, torch.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from experiments import speed
from experiments.harness.flags import Flags
from experiments.timing import device_checks
from experiments.timing.contenders import PYTORCH_PEERS
from experiments.timing.processes import in_own_process
from metadeconf.base.errors import require, short_errors

# The two after the first are the other schedule and the other convolution, to choose between.
_CONTENDERS = ("metadeconf", "one_task_at_a_time", "own_convolution", "bfloat16", *PYTORCH_PEERS)


def check() -> list[str]:
    """Prints each check, and returns those that failed."""
    failed = []
    for name, difference in device_checks.differences():
        print(f"{name}: differs by {difference:.1e}", flush=True)
        if not difference <= device_checks.TOLERANCE:
            failed.append(name)
    return failed


def _backend() -> str:
    return jax.default_backend()


def main(arguments: Sequence[str]) -> None:
    define = Flags("accelerator")
    define.path(
        "out", "The folder for speed.json and speed_paper_batches.json.", "runs/accelerator"
    )
    define.switch("checks_only", "Time nothing.")
    define.switch("on_cpu", "Run even if JAX finds no accelerator.")
    define.count("rounds", "Turns that each contender takes.", 1)
    with short_errors():
        flags = define.parse(arguments, __doc__)
        # Only child processes touch the device, so that each has all of its memory.
        require(
            flags.on_cpu or in_own_process(_backend) != "cpu",
            'JAX finds no accelerator; install its build for one, as in pip install "jax[cuda12]".',
        )
        failed = in_own_process(check)
        require(not failed, f"These checks failed, so nothing was timed: {', '.join(failed)}.")
    if not flags.checks_only:
        shared = [f"--contenders={','.join(_CONTENDERS)},stock_jax", f"--rounds={flags.rounds}"]
        for name, more in (("speed", []), ("speed_paper_batches", ["--paper_batches"])):
            speed.main([*shared, *more, f"--out={Path(flags.out, name)}.json"])


if __name__ == "__main__":
    main(sys.argv[1:])
