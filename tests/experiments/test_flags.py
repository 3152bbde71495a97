import importlib

import pytest
from helpers import ROOT

from experiments import sinusoid
from experiments.harness.launch import all_flags
from experiments.harness.methods import BACKBONES, REGULARIZERS

NAMES = ("sinusoid", "omniglot", "miniimagenet", "cifar_fs", "pose", "coil100", "drug", "fsmol")
EXPERIMENTS = {name: importlib.import_module(f"experiments.{name}") for name in NAMES}


def parse(name, *arguments):
    return all_flags(name, EXPERIMENTS[name].define_flags).parse(arguments, "")


@pytest.mark.parametrize(
    ("name", "argument", "message"),
    [
        ("sinusoid", "--family=cosine", "paper|joint"),
        ("sinusoid", "--backbone=mammal", "<maml"),
        ("sinusoid", "--regularizers=dropot", "choose from none, dropout, bins"),
        ("sinusoid", "--regularizers=none,bins", "one or the other"),
        ("sinusoid", "--regularizers=dropout,dropout", "twice"),
        ("sinusoid", "--dropout_sites=output", "hidden, input, code"),
        ("sinusoid", "--dropout_rate=1", "below 1"),
        ("sinusoid", "--initializer=he", "choose from glorot"),
        ("sinusoid", "--backbone=cavia --context_site=layer9", "choose from input"),
        ("sinusoid", "--steps=0", "--steps=0"),
        ("sinusoid", "--shots=many", "--shots=many"),
        ("sinusoid", "--outer_learning_rate=nan", "finite number"),
        ("sinusoid", "--step_weights=0.5,0.5", "2 step_weights for 5"),
        ("sinusoid", "--step_weights=even", "annealed, last"),
        ("sinusoid", "--stepz=3", "steps? See --help"),
        ("sinusoid", "steps=3", "--name=value"),
        ("sinusoid", "--flagfile=absent.cfg", "absent.cfg"),
        ("sinusoid", "--backbone=ridge", "each bring a head"),
        ("sinusoid", "--backbone=reptile", "needs an outer loss on the query set"),
        ("sinusoid", "--regularizers=channel_shuffle", "regression has none"),
        ("sinusoid", "--not_adapted=Dense_9", "Dense_0"),
        ("omniglot", "--dropout_sites=code", "choose from hidden, input, block1"),
        ("drug", "--group=5", "1|2|3|4"),
        ("omniglot", "--network=resnet", "strided|pooled|unpooled|deep"),
    ],
)
def test_a_wrong_flag_gets_a_short_message_and_takes_no_folder(name, argument, message, tmp_path):
    with pytest.raises(SystemExit) as stopped:
        EXPERIMENTS[name].main([f"--workdir={tmp_path}/run", *argument.split()])
    assert message in str(stopped.value)
    assert len(str(stopped.value)) < 250
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "path", sorted((ROOT / "experiments" / "flagfiles").glob("*.cfg")), ids=lambda path: path.stem
)
def test_shipped_flagfiles_parse_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (name,) = filter(path.stem.startswith, NAMES)
    flags = parse(name, f"--flagfile=experiments/flagfiles/{path.name}", "--shots=7")
    assert flags.shots == 7


def test_a_users_flagfile_wins_over_the_shipped_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    local_flagfile = tmp_path / "experiments" / "flagfiles" / "sinusoid.cfg"
    local_flagfile.parent.mkdir(parents=True)
    local_flagfile.write_bytes(b"# Mine\r\n\r\n--steps=12\r\n")
    flags = parse("sinusoid", "--steps=3", "--flagfile=experiments/flagfiles/sinusoid.cfg")
    assert (flags.steps, flags.regularizers) == (12, ["dropout", "bins"])


def test_help_shows_the_flagfiles_defaults(capsys):
    with pytest.raises(SystemExit, match="0"):
        sinusoid.main(["--help"])
    assert "(default: 'dropout,bins')" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("sites", "expected", "columns"),
    [
        ("hidden", ("hidden",), None),
        ("input", ("input",), None),
        ("code", ("input",), (*range(1, 31),)),
    ],
)
def test_dropout_sites_reach_the_learner(sites, expected, columns):
    benchmark = sinusoid.build(parse("sinusoid", f"--dropout_sites={sites}"))
    dropout, bins = benchmark.learner.regularizers
    assert (dropout.sites, dropout.columns, bins.label_range) == (expected, columns, (-5, 5))
    assert ("our variant" in benchmark.description) == (sites != "hidden")


FUNCTIONS = {
    "gp": "gaussian_process",
    "dropout": "query_dropout",
    "meta_aug": "label_shift",
    "swap": "feature_swap",
}


@pytest.mark.parametrize("name", [name for name in BACKBONES if name != "protonet"])
def test_a_backbones_flag_gives_that_backbone(name):
    benchmark = sinusoid.build(parse("sinusoid", f"--backbone={name}", "--regularizers=none"))
    assert benchmark.learner.backbone.name == FUNCTIONS.get(name, name)


@pytest.mark.parametrize("name", [name for name in REGULARIZERS if name != "channel_shuffle"])
def test_a_regularizers_flag_gives_that_regularizer(name):
    (part,) = sinusoid.build(parse("sinusoid", f"--regularizers={name}")).learner.regularizers
    assert part.name == FUNCTIONS.get(name, name)


@pytest.mark.parametrize(("regularizers", "factor"), [("bins", 4 * 3), ("dropout", 3)])
def test_only_bins_raise_the_heads_rate_by_their_number(regularizers, factor):
    given = ["--bins=4", "--bins_keep_head_rate", "--head_rate_factor=3"]
    flags = parse("sinusoid", f"--regularizers={regularizers}", *given)
    inner = sinusoid.build(flags).learner.inner
    assert inner.head_learning_rate == pytest.approx(factor * inner.learning_rate)


def test_a_tilde_in_a_path_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    flags = parse("omniglot", "--workdir=~/run", "--data_dir=~/data")
    assert (flags.workdir, flags.data_dir) == ("/home/me/run", "/home/me/data")
