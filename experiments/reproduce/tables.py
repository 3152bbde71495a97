"""The paper's tables and figures, and some of our own, as panels of rows."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from experiments.reproduce import published
from experiments.reproduce.methods import (
    BACKBONES,
    BIN_COUNTS,
    DROPOUT_RATES,
    METHODS,
    READINGS,
)


class Row(NamedTuple):
    """One row of a panel, which names a cell within the panel's setting.

    Attributes:
        published: The paper's figure for it, as text.
        core: Whether the verdicts at the cpu budget call for it.
        reading: The reading that it runs under, if not the study's.
        against: The method that its gain is over, if not the usual one.
    """

    method: str
    published: str = ""
    core: bool = True
    reading: str | None = None
    against: str | None = None

    @property
    def baseline(self) -> str:
        """The method that its gain is over: `against`, or else its plain backbone, or else MAML."""
        backbone = self.method.split("+")[0]
        return self.against or (backbone if backbone in BACKBONES else "maml")


class Panel(NamedTuple):
    """One column of the paper's table."""

    setting: str
    rows: Sequence[Row]


class PaperTable(NamedTuple):
    """A table or figure.

    Attributes:
        measures: The columns after the test score, as keys of `markdown.MEASURES`.
        comparable: Whether its scores can be set beside the paper's, and the matches counted.
    """

    title: str
    panels: Sequence[Panel]
    measures: tuple[str, ...] = ()
    comparable: bool = False


ABLATION = ("maml", "bins", "dropout", "maml+cures")
_MAML_AND_CURES = ("maml", "maml+cures")
_ALL = tuple(METHODS)
_WIDE = ("sinusoid_5", "sinusoid_10")
_NARROW = ("narrow_5", "narrow_10")
_OUR_SINUSOID_ROWS = ("swap", "mixture", "hidden_code", "bayes")
_OTHER_CURVES = ("joint_code", "one_frequency", "amplitude")
# The narrow sinusoids have these readings already.
_NARROW_READINGS = ("customary_rate", "long_test")
_IMAGES = ("omniglot_1", "omniglot_5", "miniimagenet_1", "miniimagenet_5")
# Each setting's experiment, and its shortcut-free reference.
_CHEAP_SETTINGS = {"narrow_10": ("sinusoid", "hidden_code"), "omniglot_1": ("omniglot", "shuffled")}


def _panel(setting: str, methods: Iterable[str], core: Collection[str] = _ALL) -> Panel:
    """Returns a panel without published figures, in which the methods in `core` are core rows."""
    return Panel(setting, [Row(method, core=method in core) for method in methods])


def _panels(
    figures: Mapping[str, Sequence[str]],
    settings: Sequence[str],
    core: Mapping[str, Collection[str]],
    ours: Sequence[str] = (),
) -> list[Panel]:
    """Returns a panel for each column of the paper's `figures`, with `ours` below its rows."""
    rows = dict(figures) | dict.fromkeys(ours, ("",) * len(settings))
    return [
        Panel(name, [Row(key, row[place], key in core.get(name, ())) for key, row in rows.items()])
        for place, name in enumerate(settings)
    ]


def _ablation_under_readings(setting: str, experiment: str, reference: str) -> Panel:
    """Returns the ablation under each reading, without the rows that the reading leaves alone."""
    built_in = _NARROW_READINGS if setting in _NARROW else ()
    rows = [
        Row(method, reading=name)
        for name, reading in READINGS.items()
        for method in ABLATION
        if name not in (*_OTHER_CURVES, *built_in)
        and reading.experiment in (None, experiment)
        and reading.regularizer in (None, *METHODS[method].regularizers)
    ]
    return Panel(setting, [*rows, Row(reference, reading=None if built_in else "customary_rate")])


def _sinusoid_readings(setting: str, column: int) -> Panel:
    """Returns the panel of MAML with and without the cures, under each reading of the sinusoids."""
    rows = [
        Row(method, published.TABLE1[method][column], reading=name)
        for name in ("primary", "nearest", *_OTHER_CURVES)
        for method in _MAML_AND_CURES
    ]
    return Panel(setting, [*rows, *map(Row, ("code_dropout", *_OUR_SINUSOID_ROWS))])


_BINS = ("maml", *(f"bins={count}" for count in BIN_COUNTS))
_RATES = ("maml", *(f"dropout={rate}" for rate in DROPOUT_RATES))
_HEAD_RATES = (
    *map(Row, ("maml", "slow_head", "bins", "bins_fast_head")),
    Row("bins", against="slow_head"),
)
_TUNED_ROWS = (
    Row("maml:tuned", against="maml"),
    *(Row(method, against="maml:tuned") for method in ("metamix:tuned", "cures:tuned")),
)
_LONG_RUNS = (
    *(Row(method, published.TABLE4[method][0]) for method in _MAML_AND_CURES),
    *map(Row, ("shuffled", "protonet")),
    *(Row(method, reading="last_state") for method in _MAML_AND_CURES),
)
_DEPTH_PANELS = _panels(
    published.TABLE5,
    ("omniglot_shallow", "omniglot_deep"),
    {"omniglot_shallow": _ALL, "omniglot_deep": _ALL},
    ("shuffled",),
)
_DEPTH_READINGS = (
    *(Row(method, reading="last_state") for method in _MAML_AND_CURES),
    *(Row(method, reading="customary_rate") for method in (*_MAML_AND_CURES, "shuffled")),
)
_COLLAPSE = tuple(
    Row(method, core=False, reading=reading)
    for reading in (None, "last_state")
    for method in (*_MAML_AND_CURES, "shuffled")
)
_MINIIMAGENET_FIGURES = {method: row[2] for method, row in published.TABLE7.items()}
_ON_MINIIMAGENET = (*ABLATION, "maml+metamix", "metamix+cures")


def _tracked(setting: str, methods: Sequence[str]) -> Panel:
    """Returns a miniImageNet panel with the early-stopped rows, and then those of the last step."""
    rows = [
        Row(method, _MINIIMAGENET_FIGURES.get(method, ""), reading=reading)
        for reading in (None, "last_state")
        for method in methods
    ]
    return Panel(setting, rows)


TABLES = {
    "table1": PaperTable(
        "Table 1: sinusoids",
        _panels(published.TABLE1, _NARROW, dict.fromkeys(_NARROW, _ALL), _OUR_SINUSOID_ROWS),
        comparable=True,
    ),
    "table2": PaperTable(
        "Table 2: drug activity",
        _panels(
            published.TABLE2,
            ("drug_1", "drug_2", "drug_3", "drug_4"),
            {"drug_1": (*_MAML_AND_CURES, "gp")},
            ("gp",),
        ),
        ("median", "useful"),
    ),
    "table3": PaperTable(
        "Table 3: pose",
        _panels(
            published.TABLE3, ("pose_10", "pose_15"), {"pose_10": (*_MAML_AND_CURES, "gp")}, ("gp",)
        ),
    ),
    "table4": PaperTable(
        "Table 4: images with fixed labels",
        _panels(published.TABLE4, _IMAGES, {"omniglot_1": _ALL}, ("mlti", "protonet", "shuffled")),
    ),
    "table5": PaperTable(
        "Table 5: shallow against deep",
        [Panel(setting, [*rows, *_DEPTH_READINGS]) for setting, rows in _DEPTH_PANELS],
        ("before", "step"),
    ),
    "collapse": PaperTable(
        "Do the cures save a deep network that has collapsed?",
        [Panel("omniglot_deep_few", _COLLAPSE)],
        ("before", "step"),
    ),
    "table6": PaperTable(
        "Table 6: the ordinary setting",
        _panels(published.TABLE6, ("ordinary_1", "ordinary_5"), {"ordinary_1": _MAML_AND_CURES}),
    ),
    "table7": PaperTable(
        "Table 7: with MetaMix, on images", _panels(published.TABLE7, _IMAGES, {"omniglot_1": _ALL})
    ),
    "table8": PaperTable(
        "Table 8: with MetaMix, on sinusoids",
        _panels(published.TABLE8, _NARROW, dict.fromkeys(_NARROW, _ALL)),
        comparable=True,
    ),
    "figure3": PaperTable(
        "Figure 3: the ablation",
        [
            _panel("pose_10", ABLATION, _MAML_AND_CURES),
            _panel("narrow_10", ABLATION),
            _panel("miniimagenet_1", ABLATION),
            _panel("omniglot_1", ABLATION),
        ],
    ),
    "figure5": PaperTable(
        "Figure 5: the number of bins and the dropout rate",
        [
            _panel("miniimagenet_1", _BINS, ()),
            _panel("narrow_10", _BINS),
            _panel("miniimagenet_1", _RATES, ()),
            _panel("narrow_10", _RATES),
        ],
    ),
    "summary": PaperTable(
        "The paper's figures beside ours",
        [
            *_panels(published.TABLE8, _NARROW, dict.fromkeys(_NARROW, _ALL), _OUR_SINUSOID_ROWS),
            Panel("miniimagenet_1", [Row(*pair) for pair in _MINIIMAGENET_FIGURES.items()]),
        ],
    ),
    "miniimagenet": PaperTable(
        "miniImageNet with fixed labels",
        [_tracked("miniimagenet_1", _ON_MINIIMAGENET)],
        ("before", "step"),
    ),
    "protocol": PaperTable(
        "miniImageNet under the published protocol",
        [_tracked("protocol_1", _MAML_AND_CURES)],
        ("before", "step"),
    ),
    "baseline": PaperTable(
        "Does MAML near Finn et al.'s 48.7% on miniImageNet?",
        [_panel(setting, ["maml"]) for setting in ("ordinary_1", "ordinary_long")],
        ("step",),
    ),
    "long_runs": PaperTable(
        "Omniglot on the whole training pool",
        [Panel("omniglot_full", _LONG_RUNS)],
        ("before", "step"),
    ),
    "head_rate": PaperTable(
        "Do bins only slow the head down?",
        [Panel("omniglot_1", _HEAD_RATES)],
    ),
    "tuning": PaperTable(
        "Twelve trials for each method",
        [Panel(name, _TUNED_ROWS) for name in _CHEAP_SETTINGS],
    ),
    "miniimagenet_tuning": PaperTable(
        "Two trials for each method on miniImageNet",
        [Panel("miniimagenet_1", _TUNED_ROWS)],
        ("before", "step"),
    ),
    "sinusoids": PaperTable(
        "Sinusoids on [−5, 5]",
        [_sinusoid_readings(setting, place) for place, setting in enumerate(_WIDE)],
    ),
    "readings": PaperTable(
        "The ablation under the other readings",
        [_ablation_under_readings(setting, *facts) for setting, facts in _CHEAP_SETTINGS.items()],
    ),
}
