"""Times what users call beside the step and `fit`, each beside a peer. Keep the machine idle.

python -m experiments.interfaces
"""

import statistics
import timeit
from collections.abc import Sequence

from experiments.harness.flags import Flags
from experiments.interfaces import library_calls, table_calls
from metadeconf.tools import aligned, require_choice, short_errors

CALLS = {
    call.__name__: call
    for call in (
        *(library_calls.adapt_and_predict, library_calls.evaluate, library_calls.audit),
        library_calls.train_on_an_iterable,
        *(table_calls.estimator, table_calls.explain, table_calls.load_a_table),
    )
}
# A turn repeats its call for at least this many seconds, as `timeit.Timer.autorange` does.
_LEAST_TURN = 0.2


def timed(pair: library_calls.Pair, rounds: int) -> list[str]:
    """Times our call and its peer in alternating turns.

    Returns as text both medians in milliseconds, their ratio, and the seconds of each first call.
    """
    firsts, paces = ([timeit.timeit(call, number=1) for call in pair] for _ in range(2))
    counts = [int(_LEAST_TURN / pace) + 1 for pace in paces]
    turns = [
        [
            timeit.timeit(call, number=count) / count
            for call, count in zip(pair, counts, strict=True)
        ]
        for _ in range(rounds)
    ]
    ours, peer = map(statistics.median, zip(*turns, strict=True))
    return [f"{value:.3g}" for value in (1e3 * ours, 1e3 * peer, peer / ours, *firsts)]


def main(arguments: Sequence[str]) -> None:
    """Prints a table of times, with a row for each call and size."""
    define = Flags("interfaces")
    define.words("calls", "A comma list.", ",".join(CALLS))
    define.words("sizes", "A comma list.", ",".join(library_calls.SIZES))
    define.count("rounds", "Turns that each side takes.", 5)
    with short_errors():
        flags = define.parse(arguments, __doc__)
        for name in flags.calls:
            require_choice("call", name, CALLS)
        for size in flags.sizes:
            require_choice("size", size, library_calls.SIZES)
        header = ["call", "size", "ms", "the peer's", "lead", "first call s", "the peer's"]
        rows = [
            [name, size, *timed(CALLS[name](size), flags.rounds)]
            for name in flags.calls
            for size in flags.sizes
        ]
        print(aligned([header, *rows]))
