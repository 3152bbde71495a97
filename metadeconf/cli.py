"""The command `metadeconf`. It parses flags, calls `metadeconf.auto`, and prints."""

import argparse
import atexit
import functools
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metadeconf.base.errors import require, short_errors
from metadeconf.base.machine import OBJECTS_BETWEEN_COLLECTIONS
from metadeconf.base.phrases import counted

# Each command imports `auto` itself. That takes seconds, for which --help should not wait.


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command that `arguments` give, or by default the command line.

    Only in the latter case does it change settings of the whole process, to start more quickly.
    """
    given = vars(_parser().parse_args(arguments))
    run = given.pop("run")
    with short_errors():
        if arguments is None:
            _start_quickly(predicts=run in _ANSWERING)
            given |= {"keeps_programs": True} if run in _ANSWERING else {}
        _print_outcome(run(**given))


def _print_outcome(text: str) -> None:
    """Prints a finished command's text. It is no error if a reader such as `head` has left."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # Python flushes again when it exits, which would fail in the same way.
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _start_quickly(predicts: bool) -> None:
    """Cuts the time of start-up and exit, with fewer garbage collections and imports."""
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Python would search them all again before it exits.
    if predicts:
        # LightGBM imports scikit-learn if it can, which takes a quarter of a prediction's time.
        sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]


def _fit(data: str, **options: Any) -> str:
    """Runs `metadeconf fit`, and returns the summary of its results."""
    from metadeconf import auto

    results = auto.fit(data, **options)
    return (
        f"\n{results}\n\nFor plots and the audit's evidence: metadeconf audit {options['workdir']}"
    )


def _audit(workdir: str) -> str:
    """Runs `metadeconf audit`, and returns the audit's text with the names of its files."""
    from metadeconf import auto
    from metadeconf.auto.model.storage import AUDIT, REPORT

    return f"{auto.audit(workdir)}\n\nWrote {Path(workdir, AUDIT)} and {Path(workdir, REPORT)}."


def _answer(call: str, workdir: str, keeps_programs: bool = False, **options: Any) -> str:
    """Runs `predict` or `suggest`, as `call` says, and prints each warning on one line.

    With `keeps_programs`, JAX's compiled programs are cached on disk for the next run.
    """
    from metadeconf import auto

    results = auto.load(workdir)
    if keeps_programs and results.needs_jax:
        from metadeconf.training.compilation_cache import enable_compilation_cache

        enable_compilation_cache()
    with warnings.catch_warnings():
        warnings.simplefilter("always", auto.DataWarning)
        warnings.showwarning = _show_warning
        rows = getattr(results, call)(**options)
    return f"Wrote {counted(len(rows), 'row')} to {options['out']}."


_ANSWERING = _predict, _suggest = [
    functools.partial(_answer, call) for call in ("predict", "suggest")
]


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Prints a warning to standard error, without its file and line."""
    print(f"Warning: {message}", file=sys.stderr)


def _example(folder: str) -> str:
    """Runs `metadeconf example`, which writes the example's three tables as CSV files."""
    from metadeconf import auto
    from metadeconf.auto.io.writing import writer_for

    files = {Path(folder, f"{name}.csv"): table for name, table in auto.example()._asdict().items()}
    for path in files:
        require(not path.exists(), f"{path} exists; choose another folder.")
    for path, table in files.items():
        writer_for(path)(table)
    return f"Wrote {', '.join(map(str, files))}."


def _listed(text: str) -> list[str]:
    """Splits a flag's comma list."""
    from metadeconf.auto.dataset.names import split_list

    return split_list(text)


def _add_reading_flags(flag: Any) -> None:
    """Adds the flags that say how a table is parsed. `flag` is a parser's `add_argument`."""
    flag("--decimal", choices=("point", "comma"), help="the decimal mark, if it is in doubt")
    flag(
        "--missing",
        type=_listed,
        action="extend",
        metavar="VALUES",
        help="a comma list of values that stand for none, each alone or as COLUMN=VALUE",
    )
    flag("--encoding", metavar="NAME", help="a text file's, such as cp1250; by default detected")
    flag(
        "--date-format",
        "--date_format",
        metavar="FORMAT",
        help="how dates are written, such as %%d/%%m/%%y, if they have two readings",
    )


def _add_answering_flags(flag: Any) -> None:
    """Adds the flags that `predict` and `suggest` share."""
    flag("workdir", metavar="DIR", help="the work directory of a fit")
    flag("--support", metavar="FILE", help="labelled rows of the new tasks, if they have any")
    flag("--out", required=True, metavar="FILE", help="a CSV, TSV, Parquet or xlsx file to write")
    flag(
        "--known",
        metavar="FILE",
        help="the molecules' results in other tasks (the fitted file); none uses structure alone",
    )
    flag(
        "--bound",
        metavar="COLUMN",
        help="the support set's marks =, < or >, if fit had no such column",
    )
    flag("--encoder", metavar="DIR", help="a folder that holds the fit's own encoder")
    _add_reading_flags(flag)


def _parser() -> argparse.ArgumentParser:
    """Builds the parser. Each command sets `run` to a function that returns the text to print."""
    parser = argparse.ArgumentParser(
        prog="metadeconf",
        description="Fits a model that adapts to a new task from a few labelled rows, and tells "
        "whether it has memorised its training tasks.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str) -> Any:
        # An abbreviation that works today would break when a release adds a flag.
        options: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
        added = commands.add_parser(name, help=text, description=text, **options)
        added.set_defaults(run=run)
        return added.add_argument

    columns: dict[str, Any] = {"type": _listed, "action": "extend", "metavar": "COLUMNS"}

    flag = command("fit", _fit, "Fit on many small tasks, and test on held-out ones.")
    flag("data", metavar="DATA", help="a table's file, such as CSV or xlsx, or a folder of images")
    flag("--workdir", required=True, metavar="DIR", help="where the model and the results go")
    flag(
        "--target",
        metavar="COLUMNS",
        help="what to predict: a column, or a comma list of numeric ones",
    )
    flag("--task", metavar="COLUMNS", help="each row's task; without it, classes are held out")
    flag("--shots", type=int, metavar="K", help="the labelled rows that a new task will have")
    flag("--smiles", metavar="COLUMN", help="a column of molecules")
    flag("--text", **columns, help="a comma list of columns of free text")
    flag(
        "--encoder",
        metavar="NAME",
        help="a pretrained model on the hub or in a folder; with none, images start from scratch",
    )
    flag(
        "--method",
        metavar="NAME",
        help="auto blends all that suit; or name one, such as prior, paper, trees or gp+swap",
    )
    flag(
        "--minutes", type=float, metavar="BUDGET", help="a time limit; by default the work is fixed"
    )
    flag("--steps", type=int, metavar="N", help="outer steps for each meta-learner")
    flag("--seed", type=int, metavar="S", help="decides the split and the weights (0)")
    flag(
        "--objective",
        choices=("regression", "classification"),
        help="by default, told from the target's values",
    )
    flag("--ignore", **columns, help="a comma list of columns that are not inputs")
    flag("--categorical", **columns, help="a comma list of columns whose numbers are codes")
    flag("--order", metavar="COLUMN", help="the time; a task's earliest rows are its support set")
    flag("--group", metavar="COLUMNS", help="keep tasks that share its value in one split")
    flag(
        "--likelihood",
        metavar="KIND",
        help="normal, count, positive, proportion or rating; by default the data decides",
    )
    flag("--bound", metavar="COLUMN", help="marks =, < or > that say whose label is only a bound")
    flag("--weight", metavar="COLUMN", help="how much each row counts")
    flag("--keep", **columns, help="a comma list of inputs that are neither shrunk nor dropped")
    flag("--ways", type=int, metavar="N", help="without --task, the classes in a task (5)")
    flag(
        "--image-size",
        "--image_size",
        type=int,
        metavar="PIXELS",
        help="an image's side (the encoder's own, or without one 32)",
    )
    _add_reading_flags(flag)

    flag = command("audit", _audit, "Tell whether the fitted model has memorised.")
    flag("workdir", metavar="DIR", help="the work directory of a fit")

    flag = command("predict", _predict, "Adapt to new tasks, and label their query rows.")
    flag("--query", required=True, metavar="FILE", help="the rows to predict")
    flag(
        "--quantiles",
        type=_listed,
        action="extend",
        metavar="LEVELS",
        help="a comma list such as 0.1,0.9; each adds a column",
    )
    flag("--explain", action="store_true", help="split each prediction into its inputs' effects")
    _add_answering_flags(flag)

    flag = command("suggest", _suggest, "Pick the candidates that are most worth measuring next.")
    flag("--candidates", required=True, metavar="FILE", help="the rows to choose from")
    flag("--count", type=int, metavar="N", help="how many to pick for each task (1)")
    flag(
        "--goal",
        choices=("max", "min", "learn"),
        help="the highest label (the default), the lowest, or better predictions of the others",
    )
    flag("--seek", metavar="NAME", help="the class, or the one of several targets, to aim at")
    flag("--repeats", action="store_true", help="allow candidates that have been measured already")
    _add_answering_flags(flag)

    flag = command("example", _example, "Write a small generated example.")
    flag("folder", metavar="DIR", help="where sensors.csv, support.csv and query.csv go")
    return parser
