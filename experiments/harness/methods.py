"""The methods that experiments can name. A new one adds its flags and a table entry here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from absl.flags import FlagValues

import metadeconf as md
from experiments.harness.flags import Flags
from metadeconf.regularizers.dropgrad import NOISES
from metadeconf.regularizers.taml import MEASURES
from metadeconf.tools import require


class DataFacts(NamedTuple):
    """What methods need to know about a benchmark's data.

    Attributes:
        row_shape: The shape of one example's inputs.
        label_range: The lowest and highest training label, for regression.
        column_groups: Names for sets of input columns, which `--dropout_sites` then accepts.
            Those named "fingerprint" get a Tanimoto kernel.
        label_period: The period of labels that wrap around, as angles do.
        pretrained: Gives the benchmark's network, trained to classify its training examples.
    """

    objective: md.Objective
    row_shape: tuple[int, ...]
    label_range: tuple[float, float] | None = None
    column_groups: Mapping[str, Sequence[int]] = {}
    pretrained: Callable[[], md.Model] | None = None
    label_period: float | None = None


class ConfiguredPart(NamedTuple):
    """A backbone or regularizer built from flags, and what it changes in the rest of the learner.

    Attributes:
        settings: The part's settings in words, for the run's description.
        inner_rate: Replaces `--inner_learning_rate`.
        head_rate_factor: Multiplies `--head_rate_factor`.
        model: Gives a model to use in place of the benchmark's.
    """

    part: Any
    settings: str = ""
    inner_rate: float | None = None
    head_rate_factor: float = 1.0
    model: Callable[[], md.Model] | None = None


Builder = Callable[[FlagValues, DataFacts], ConfiguredPart]


def define_method_flags(define: Flags) -> None:
    """Defines `--backbone`, `--regularizers` and each method's own flags."""
    define.choice("backbone", "What adapts, and how.", list(BACKBONES))
    define.count("context_size", "cavia: the context's length; 5, or 100 for images, if unset.")
    define.text("context_site", "cavia: the site that the context scales and shifts.")
    define.number("context_rate", "cavia: the inner rate, in place of --inner_learning_rate.", 1.0)
    define.number("imaml_strength", "imaml: the pull toward the initial weights.", 1.0)
    define.count("imaml_solver_steps", "imaml: conjugate-gradient steps.", 5)
    define.number("imaml_damping", "imaml: added to the Hessian's diagonal.", 1.0)
    define.number("ridge_penalty", "ridge: the first penalty, which is then meta-learned.", 1.0)
    define.count("mixture_heads", "mixture: how many heads there are.", 32)
    define.count("mixture_size", "mixture: the features of each head.", 4)
    define.number("likelihood_weight", "mixture, gp: the weight of the likelihood's term.", 1.0)

    define.words("regularizers", f"none, or a comma list of {', '.join(REGULARIZERS)}.")
    define.number("dropout_rate", "dropout: the chance that a unit is dropped.")
    define.words("dropout_sites", "dropout: a comma list of hidden, input, ...", "hidden")
    define.switch("dropout_per_row", "dropout: draw a mask for each row, not for each task.")
    define.count("bins", "bins: M, their number.", 5, least=2)
    define.number("bin_weight", "bins: the weight of their loss.")
    define.switch("bins_in_inner_loop", "bins: add their loss on the support set too.")
    define.switch(
        "bins_keep_head_rate",
        "bins: multiply the head's inner rate by M, since their mean divides its effect by M.",
    )
    define.number("mix_concentration", "metamix, query_mixup: a, in the Beta(a, a) of the share.")
    define.words("mix_sites", "metamix, query_mixup: a comma list of sites; the usual if unset.")
    define.number("shuffle_chance", "channel_shuffle: the share of tasks shuffled.", 0.5)
    define.count("shuffle_start", "channel_shuffle: its first outer step.", 0, least=0)
    define.number("label_shift", "meta_aug, for regression: the largest shift.", 1.0)
    define.count("mr_encoder_layers", "mr_*: how many linear layers form the encoder.", 1)
    define.number("mr_weights_beta", "mr_weights: the weight of the KL term.", 5e-5)
    define.number("mr_deviation", "mr_weights: the noise's first standard deviation.", 1e-3)
    define.number("mr_activations_beta", "mr_activations: the weight of the KL term.", 0.1)
    define.number("dropgrad_rate", "dropgrad: p, for a variance of p / (1 - p).", 0.1)
    define.choice("dropgrad_noise", "dropgrad: the kind of noise.", list(NOISES))
    define.count("meta_dropout_draws", "meta_dropout: draws per inner step at test time.", 30)
    define.number("taml_weight", "taml: the weight of its measure.", 0.1)
    define.choice("taml_measure", "taml: what it measures.", MEASURES)
    define.count("ifsl_slices", "ifsl: feature-wise slices; 1 for none.", 8)
    define.switch("ifsl_class_wise", "ifsl: add the class-wise adjustment.")
    define.number("weight_decay", "weight_decay: the weight of half the squared norm.", 1e-4)
    define.number("label_scale", "label_scale: the largest factor.", 2.0)
    define.number("input_scale", "input_scale: the largest factor.", 1.1)
    define.number("mlti_concentration", "mlti: a, in the Beta(a, a) of the share.", 2.0)


def _from_flags(factory: Callable[..., Any], **flag_of_argument: str) -> Builder:
    """Returns a builder that calls `factory`, reading each argument from the flag named for it."""

    def build(flags: FlagValues, facts: DataFacts) -> ConfiguredPart:
        arguments = {name: flags[flag].value for name, flag in flag_of_argument.items()}
        given = (f"{name}={value}" for name, value in arguments.items() if value is not None)
        return ConfiguredPart(factory(**arguments), ", ".join(given))

    return build


def _cavia(flags: FlagValues, facts: DataFacts) -> ConfiguredPart:
    """Builds CAVIA, whose context has its own inner rate."""
    part, rate = md.cavia(flags.context_size, site=flags.context_site), flags.context_rate
    return ConfiguredPart(part, f"inner rate {rate}", inner_rate=rate)


def _gaussian_process(flags: FlagValues, facts: DataFacts) -> ConfiguredPart:
    """Builds the Gaussian-process head, with a Tanimoto kernel on any fingerprint columns."""
    bits = facts.column_groups.get("fingerprint")
    part = md.gaussian_process(tanimoto=bits, likelihood_weight=flags.likelihood_weight)
    return ConfiguredPart(part, "with a Tanimoto kernel" if bits else "")


def _dropout(flags: FlagValues, facts: DataFacts) -> ConfiguredPart:
    """Builds query dropout. A site may also name one of the benchmark's groups of input columns."""
    chosen, groups = flags.dropout_sites, facts.column_groups
    columns = [column for site in chosen for column in groups.get(site, ())]
    for site in groups.keys() & chosen:
        require(groups[site], f"These tasks have no {site} to drop; change --dropout_sites.")
    part = md.query_dropout(
        flags.dropout_rate,
        sites=["input" if site in groups else site for site in chosen],
        columns=columns if columns and "input" not in chosen else None,
        per_row=flags.dropout_per_row,
    )
    where = ",".join(chosen) + (" for each row" if flags.dropout_per_row else "")
    origin = "our variant; the paper's is hidden, for each task"
    if where == "hidden":
        origin = "as in the paper"
    return ConfiguredPart(part, f"{flags.dropout_rate} at site {where}, {origin}")


def _bins(flags: FlagValues, facts: DataFacts) -> ConfiguredPart:
    """Builds the bins regularizer, with a faster head under `--bins_keep_head_rate`."""
    part = md.bins(
        flags.bins, flags.bin_weight, facts.label_range, in_inner_loop=flags.bins_in_inner_loop
    )
    settings = f"{flags.bins}, of weight {flags.bin_weight}"
    if flags.bins_keep_head_rate:
        return ConfiguredPart(part, f"{settings}, head rate kept", head_rate_factor=flags.bins)
    return ConfiguredPart(part, settings)


def _meta_augmentation(flags: FlagValues, facts: DataFacts) -> ConfiguredPart:
    """Builds Meta-Augmentation, which shuffles class labels or shifts numeric ones."""
    if facts.objective.ways:
        return ConfiguredPart(md.label_shuffle(), "labels shuffled")
    part = md.label_shift(flags.label_shift, period=facts.label_period)
    return ConfiguredPart(part, f"labels shifted by up to {flags.label_shift}")


def _ifsl(flags: FlagValues, facts: DataFacts) -> ConfiguredPart:
    """Builds IFSL, on the benchmark's pretrained network if it has one."""
    slices, class_wise = flags.ifsl_slices, flags.ifsl_class_wise
    require(
        facts.pretrained or not class_wise,
        "--ifsl_class_wise needs classes to pretrain on, and these tasks have none; leave it out.",
    )
    features = "pretrained" if facts.pretrained else "meta-learned"
    settings = f"{slices=}, {class_wise=}, on {features} features"
    return ConfiguredPart(md.ifsl(slices, class_wise=class_wise), settings, model=facts.pretrained)


BACKBONES: dict[str, Builder] = {
    "maml": _from_flags(md.maml),
    "anil": _from_flags(md.anil),
    "meta_sgd": _from_flags(md.meta_sgd),
    "t_net": _from_flags(md.t_net),
    "cavia": _cavia,
    "reptile": _from_flags(md.reptile),
    "imaml": _from_flags(
        md.imaml,
        strength="imaml_strength",
        solver_steps="imaml_solver_steps",
        damping="imaml_damping",
    ),
    "protonet": _from_flags(md.protonet),
    "ridge": _from_flags(md.ridge, penalty="ridge_penalty"),
    "mixture": _from_flags(
        md.mixture,
        heads="mixture_heads",
        size="mixture_size",
        likelihood_weight="likelihood_weight",
    ),
    "gp": _gaussian_process,
    "task_prior": _from_flags(md.task_prior),
}
REGULARIZERS: dict[str, Builder] = {
    "dropout": _dropout,
    "bins": _bins,
    "metamix": _from_flags(md.metamix, concentration="mix_concentration", sites="mix_sites"),
    "channel_shuffle": _from_flags(
        md.channel_shuffle, chance="shuffle_chance", start_step="shuffle_start"
    ),
    "query_mixup": _from_flags(
        md.query_mixup, concentration="mix_concentration", sites="mix_sites"
    ),
    "meta_aug": _meta_augmentation,
    "mr_weights": _from_flags(
        md.mr_weights,
        weight="mr_weights_beta",
        encoder_layers="mr_encoder_layers",
        deviation="mr_deviation",
    ),
    "mr_activations": _from_flags(
        md.mr_activations, weight="mr_activations_beta", encoder_layers="mr_encoder_layers"
    ),
    "dropgrad": _from_flags(md.dropgrad, rate="dropgrad_rate", noise="dropgrad_noise"),
    "meta_dropout": _from_flags(md.meta_dropout, test_draws="meta_dropout_draws"),
    "taml": _from_flags(md.taml, weight="taml_weight", measure="taml_measure"),
    "ifsl": _ifsl,
    "weight_decay": _from_flags(md.weight_decay, weight="weight_decay"),
    "swap": _from_flags(md.feature_swap),
    "label_scale": _from_flags(md.label_scale, limit="label_scale"),
    "input_scale": _from_flags(md.input_scale, limit="input_scale"),
    "mlti": _from_flags(md.mlti, concentration="mlti_concentration"),
}
