"""The flags that every experiment has, and how flags are read."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from absl import flags

import metadeconf as md
from metadeconf.tools import require, require_choice

FLAGFILES = Path(__file__).parent.parent / "flagfiles"
# These say where things are and run, and what else is reported. They change only rounding, so a
# run may resume with others.
_INCIDENTAL_FLAGS = (
    *("workdir", "data_dir", "download_url", "test_last", "track", "tour"),
    *("devices", "tasks_at_once", "remat", "distributed", "coordinator", "hosts", "host"),
)


class _PathParser(flags.ArgumentParser[str]):
    """Expands the ~ in a path, which shells leave as it is in `--name=~/folder`."""

    def parse(self, argument: str) -> str:
        return os.path.expanduser(argument)  # noqa: PTH111 (Path raises on an unknown user.)


class Flags:
    """Defines and parses one experiment's flags, apart from absl's global ones.

    Defaults that differ by experiment come from `flagfiles/<experiment>.cfg`. In each method that
    defines a flag, `text` is its help.
    """

    def __init__(self, experiment: str) -> None:
        self.experiment = experiment
        self._values = flags.FlagValues()
        self._values.set_gnu_getopt(True)

    def count(
        self,
        name: str,
        text: str,
        default: int | None = None,
        least: int = 1,
        most: int = 2**31 - 1,
    ) -> None:
        """Defines an integer flag, whose value lies from `least` to `most`."""
        flags.DEFINE_integer(name, default, text, least, most, flag_values=self._values)

    def number(self, name: str, text: str, default: float | None = None) -> None:
        """Defines a flag for a finite number of at least 0."""
        flags.DEFINE_float(name, default, text, flag_values=self._values)
        flags.register_validator(
            name,
            lambda value: value is None or 0 <= value <= sys.float_info.max,
            "give a finite number of at least 0",
            flag_values=self._values,
        )

    def choice(self, name: str, text: str, choices: Sequence[str]) -> None:
        """Defines a flag that takes one of `choices`, the first of which is its default."""
        flags.DEFINE_enum(name, choices[0], choices, text, flag_values=self._values)

    def words(self, name: str, text: str, default: str | None = None) -> None:
        """Defines a flag for a comma-separated list."""
        flags.DEFINE_list(name, default, text, flag_values=self._values)

    def switch(self, name: str, text: str) -> None:
        """Defines a Boolean flag that is off by default."""
        flags.DEFINE_boolean(name, False, text, flag_values=self._values)

    def text(self, name: str, text: str, default: str | None = None) -> None:
        """Defines a string flag."""
        flags.DEFINE_string(name, default, text, flag_values=self._values)

    def path(self, name: str, text: str, default: str | None = None) -> None:
        """Defines a flag for a path, in which ~ is expanded."""
        flags.DEFINE(_PathParser(), name, default, text, flag_values=self._values)

    def parse(self, arguments: Sequence[str], usage: str) -> flags.FlagValues:
        """Returns the flags' values, or raises `InputError`.

        Later flags override earlier ones. `--help` prints `usage` and the flags, and exits.
        """
        values = self._values
        try:
            defaults = FLAGFILES / f"{self.experiment}.cfg"
            if defaults.exists():
                for line in values.read_flags_from_files([f"--flagfile={defaults}"]):
                    values.set_default(*line.removeprefix("--").split("=", 1))
            if {"-h", "--help", "--helpfull"} & set(arguments):
                listing = values.module_help(__name__).split(f"{__name__}:", 1)[1]
                print(f"{usage}\nFlags (--flagfile=FILE reads them from a file):{listing}")
                sys.exit(0)
            extra = values([self.experiment, *map(_with_shipped_flagfile, arguments)])[1:]
        except (flags.Error, UnicodeDecodeError) as error:
            sentence = str(error).replace(" ?", "?")
            stop = "" if sentence.endswith((".", "?")) else "."
            raise md.InputError(f"{sentence}{stop} See --help.") from error
        require(not extra, f"Unexpected argument {' '.join(extra)!r}; write flags as --name=value.")
        return values


def experiment_named(name: str) -> ModuleType:
    """Imports the module of an experiment that has a flagfile of its name."""
    names = [path.stem for path in sorted(FLAGFILES.glob("*.cfg"))]
    known = [name for name in names if (FLAGFILES.parent / f"{name}.py").exists()]
    require_choice("experiment", name, known)
    return importlib.import_module(f"experiments.{name}")


def settings_of(values: flags.FlagValues) -> dict[str, Any]:
    """Returns the values of the flags that decide the result."""
    return {name: values[name].value for name in sorted(values) if name not in _INCIDENTAL_FLAGS}


def defaults_of(values: flags.FlagValues) -> dict[str, Any]:
    """Returns the defaults of the flags that decide the result."""
    return {name: values[name].default for name in settings_of(values)}


def define_run_flags(define: Flags) -> None:
    """Defines the flags for a run's folder, seed, length, task sizes and evaluation."""
    define.path("workdir", "The run's folder; by default one under runs/, named by the settings.")
    define.count("seed", "Decides the initial weights and the training tasks.", 0, least=0)
    define.count("steps", "Outer steps.")
    define.count("shots", "Support examples (per class, for classification).")
    define.count("queries", "Query examples of a training task (per class, for classification).")
    define.count("task_batch", "Tasks per outer step.")
    define.count("validate_every", "Outer steps between validations and checkpoints.")
    define.count("validation_tasks", "Tasks that select the state to test.")
    define.count("test_tasks", "Tasks on each side of the audit, and in the test unless of assays.")
    define.switch("test_last", "Also test the state after the last step, with no early stopping.")
    define.switch(
        "track", "At each validation, also record the test score, and that before adaptation."
    )


def define_data_flags(define: Flags, tfds: bool = False) -> None:
    """Defines `--data_dir`, and `--tfds` if TensorFlow Datasets has the data set."""
    define.path(
        "data_dir",
        f"The data set's folder; by default {define.experiment}/ under $METADECONF_DATA, or else "
        "under the user's cache.",
    )
    if tfds:
        define.switch("tfds", "Read from TensorFlow Datasets, whose folder --data_dir then names.")


def _with_shipped_flagfile(argument: str) -> str:
    """Lets `experiments/flagfiles/NAME.cfg` name a shipped file from any folder."""
    prefix, separator, name = argument.rpartition("=")
    path = Path(name)
    if path.parent == Path("experiments/flagfiles") and not path.exists():
        return f"{prefix}{separator}{FLAGFILES / path.name}"
    return argument
