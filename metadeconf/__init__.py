"""Meta-learning in JAX that detects and cures task memorization."""

from metadeconf import data, models
from metadeconf.analysis.audit import Report, memorization_report
from metadeconf.analysis.evaluation import evaluate
from metadeconf.assembly import learner
from metadeconf.backbones.maml import maml
from metadeconf.episodes import Episodes, Rows
from metadeconf.errors import InputError
from metadeconf.inference import adapt, predict, predict_distribution
from metadeconf.initialization import init
from metadeconf.objectives import classification, regression
from metadeconf.outer_loop import meta_loss, meta_step
from metadeconf.parts import Regularizer
from metadeconf.regularizers.bins import bins
from metadeconf.regularizers.query_dropout import query_dropout
from metadeconf.settings import InnerLoop, Learner
from metadeconf.state import State
from metadeconf.step_weights import annealed_weights
from metadeconf.training.storage import load, save

__all__ = [
    "Episodes",
    "InnerLoop",
    "InputError",
    "Learner",
    "Regularizer",
    "Report",
    "Rows",
    "State",
    "adapt",
    "annealed_weights",
    "bins",
    "classification",
    "data",
    "evaluate",
    "init",
    "learner",
    "load",
    "maml",
    "memorization_report",
    "meta_loss",
    "meta_step",
    "models",
    "predict",
    "predict_distribution",
    "query_dropout",
    "regression",
    "save",
]
