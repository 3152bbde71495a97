"""The tables' methods, and the readings of the paper that they run under."""

from collections.abc import Mapping

from experiments.reproduce import trials
from experiments.reproduce.cells import Reading, TableMethod

# "The cures" are the paper's two regularizers against memorization.
_CURES = ("dropout", "bins")
BACKBONES = {"anil": "ANIL", "maml": "MAML", "meta_sgd": "Meta-SGD", "t_net": "T-Net"}
# These are the values on the axes of the paper's Figure 5.
BIN_COUNTS, DROPOUT_RATES = (2, 4, 8, 10, 15), (0.01, 0.05, 0.1, 0.15, 0.2, 0.3)


def _on_each_backbone() -> dict[str, TableMethod]:
    """Returns each backbone's three rows: plain, with MetaMix, and with the cures."""
    additions = {
        "": ("", ()),
        "+metamix": (" + MetaMix", ("metamix",)),
        "+cures": (" + the cures", _CURES),
    }
    return {
        backbone + key: TableMethod(
            label + words, backbone, parts, key_method=backbone == "maml" and key != "+metamix"
        )
        for backbone, label in BACKBONES.items()
        for key, (words, parts) in additions.items()
    }


def _maml_with(label: str, *regularizers: str, **flags: object) -> TableMethod:
    """Returns the row of MAML with these regularizers and flags."""
    return TableMethod(label, regularizers=regularizers, flags=flags)


def _key_method(label: str, *regularizers: str, **flags: object) -> TableMethod:
    """Returns a row like `_maml_with`, marked as a key method so that it may get more seeds."""
    return _maml_with(label, *regularizers, **flags)._replace(key_method=True)


def _tuned(
    label: str, by_experiment: Mapping[str, trials.Trials], *regularizers: str
) -> TableMethod:
    """Returns a key method that runs the given trials in place of the search for a rate."""
    return _key_method(f"{label}, tuned", *regularizers)._replace(trials=by_experiment)


def _closed_form(label: str, backbone: str, *regularizers: str, **flags: object) -> TableMethod:
    """Returns the row of a backbone that adapts in closed form, and so searches its outer rate.

    It has no inner steps to weigh. It gets none of a setting's added regularizers, since its kernel
    cannot follow mixed rows.
    """
    flags |= {"step_weights": "last"}
    return TableMethod(
        label, backbone, regularizers, flags, "outer_learning_rate", takes_added=False
    )


_PAPERS = {
    **_on_each_backbone(),
    "dropout": _key_method("MAML + dropout", "dropout"),
    "bins": _key_method("MAML + bins", "bins"),
    "metamix+cures": _maml_with("MAML + MetaMix + the cures", *_CURES, "metamix"),
    "maml:tuned": _tuned("MAML", trials.MAML),
    "metamix:tuned": _tuned("MAML + MetaMix", trials.METAMIX, "metamix"),
    "cures:tuned": _tuned("MAML + the cures", trials.CURES, *_CURES),
    "cavia": TableMethod("CAVIA", "cavia", searched="context_rate"),
    "weight_decay": _maml_with("Weight decay", "weight_decay"),
    "dropgrad": _maml_with("DropGrad", "dropgrad"),
    "mr_maml": _maml_with("MR-MAML", "mr_weights"),
    "meta_aug": _maml_with("Meta-Augmentation", "meta_aug"),
    "meta_dropout": _maml_with("Meta-Dropout", "meta_dropout"),
    "taml": _maml_with("TAML", "taml"),
    "ifsl": _maml_with("IFSL", "ifsl"),
    **{f"bins={n}": _maml_with(f"MAML + {n} bins", "bins", bins=n) for n in BIN_COUNTS},
    **{
        f"dropout={rate}": _maml_with(f"MAML + dropout {rate}", "dropout", dropout_rate=rate)
        for rate in DROPOUT_RATES
    },
}
# These never count for the paper. The tables set them in italics.
NOT_THE_PAPERS = {
    "slow_head": _key_method("MAML, head's rate ÷ 5", head_rate_factor=0.2),
    "bins_fast_head": _key_method("MAML + bins, head's rate × 5", "bins", bins_keep_head_rate=True),
    "code_dropout": _maml_with("MAML + dropout on the code", "dropout", dropout_sites="code"),
    "swap": _maml_with("MAML + feature swap", "swap"),
    "mlti": _maml_with("MAML + MLTI", "mlti"),
    "mixture": _closed_form(
        "Mixture of heads + swap + input scale",
        "mixture",
        "swap",
        "input_scale",
        mixture_heads=64,
        mixture_size=2,
        width=128,
        depth=3,
        activation="silu",
    ),
    "protonet": _closed_form("ProtoNet", "protonet"),
    "gp": _closed_form("Gaussian-process head", "gp"),
    "hidden_code": _maml_with("MAML with no code (shortcut-free)", hide_code=True),
    "shuffled": _maml_with("MAML with shuffled labels (shortcut-free)", labels="shuffled"),
    "bayes": TableMethod("Bayes limit", experiment="bayes_limit"),
}
METHODS = _PAPERS | NOT_THE_PAPERS

# Every setting has these flags. The other readings each change one.
PRIMARY_FLAGS = {
    "dropout_sites": "hidden",
    "dropout_per_row": False,
    "bins": 5,
    "bins_in_inner_loop": False,
    "bins_keep_head_rate": False,
    "step_weights": "annealed",
}
# The paper gives an inner rate only for assays. The others are those of the work that it follows.
CUSTOMARY_RATES = {"omniglot": 0.1} | dict.fromkeys(
    ("sinusoid", "drug", "fsmol", "pose", "coil100", "miniimagenet"), 0.01
)
READINGS = {
    "primary": Reading("the primary reading"),
    "last_state": Reading("no early stopping", last_state=True),
    "customary_rate": Reading("the customary inner rate", inner_rates=CUSTOMARY_RATES),
    "nearest": Reading("nearest test codes", {"test_code": "nearest"}, experiment="sinusoid"),
    "joint_code": Reading("a joint code", {"family": "joint"}, experiment="sinusoid"),
    "one_frequency": Reading(
        "a fixed frequency", {"family": "one_frequency"}, experiment="sinusoid"
    ),
    "amplitude": Reading("Yin et al.'s curves", {"family": "amplitude"}, experiment="sinusoid"),
    "features": Reading("dropout on the last layer", {"dropout_sites": "features"}, "dropout"),
    "input": Reading("dropout on all inputs", {"dropout_sites": "input"}, "dropout", "sinusoid"),
    "per_row": Reading("a mask for each row", {"dropout_per_row": True}, "dropout"),
    "inner_bins": Reading("the bin loss in the inner loop", {"bins_in_inner_loop": True}, "bins"),
    "last_step": Reading("the last step's loss alone", {"step_weights": "last"}),
    "equal_steps": Reading("equal step weights", {"step_weights": "equal"}),
    "long_test": Reading("100 test steps", {"test_inner_steps": 100}, experiment="sinusoid"),
    "five_steps": Reading(
        "5 inner steps", {"inner_steps": 5, "test_inner_steps": 10}, experiment="omniglot"
    ),
}
