"""Meta-learning in JAX that detects and cures task memorization."""

from metadeconf import data, models
from metadeconf.analysis.audit import Report, memorization_report
from metadeconf.analysis.evaluation import evaluate
from metadeconf.assembly import learner
from metadeconf.backbones.anil import anil
from metadeconf.backbones.cavia import cavia
from metadeconf.backbones.gaussian_process import gaussian_process
from metadeconf.backbones.imaml import imaml
from metadeconf.backbones.maml import maml
from metadeconf.backbones.meta_sgd import meta_sgd
from metadeconf.backbones.mixture import mixture
from metadeconf.backbones.protonet import protonet
from metadeconf.backbones.reptile import reptile
from metadeconf.backbones.ridge import ridge
from metadeconf.backbones.t_net import t_net
from metadeconf.backbones.task_prior import task_prior
from metadeconf.data.pretraining import pretrain
from metadeconf.episodes import Episodes, Rows
from metadeconf.errors import DivergenceError, InputError
from metadeconf.inference import adapt, predict, predict_distribution
from metadeconf.initialization import init
from metadeconf.objectives import classification, regression
from metadeconf.outer_loop import meta_loss, meta_step
from metadeconf.parts import Backbone, Need, Regularizer
from metadeconf.regularizers.bins import bins
from metadeconf.regularizers.channel_shuffle import channel_shuffle
from metadeconf.regularizers.dropgrad import dropgrad
from metadeconf.regularizers.feature_swap import feature_swap
from metadeconf.regularizers.ifsl import ifsl
from metadeconf.regularizers.meta_augmentation import label_shift, label_shuffle
from metadeconf.regularizers.meta_dropout import meta_dropout
from metadeconf.regularizers.metamix import metamix
from metadeconf.regularizers.mlti import mlti
from metadeconf.regularizers.mr_maml import mr_activations, mr_weights
from metadeconf.regularizers.query_dropout import query_dropout
from metadeconf.regularizers.query_mixup import query_mixup
from metadeconf.regularizers.scaling import input_scale, label_scale
from metadeconf.regularizers.taml import taml
from metadeconf.regularizers.weight_decay import weight_decay
from metadeconf.settings import InnerLoop, Learner
from metadeconf.state import State
from metadeconf.step_weights import annealed_weights
from metadeconf.training.storage import load, save

__all__ = [
    "Backbone",
    "DivergenceError",
    "Episodes",
    "InnerLoop",
    "InputError",
    "Learner",
    "Need",
    "Regularizer",
    "Report",
    "Rows",
    "State",
    "adapt",
    "anil",
    "annealed_weights",
    "bins",
    "cavia",
    "channel_shuffle",
    "classification",
    "data",
    "dropgrad",
    "evaluate",
    "feature_swap",
    "gaussian_process",
    "ifsl",
    "imaml",
    "init",
    "input_scale",
    "label_scale",
    "label_shift",
    "label_shuffle",
    "learner",
    "load",
    "maml",
    "memorization_report",
    "meta_dropout",
    "meta_loss",
    "meta_sgd",
    "meta_step",
    "metamix",
    "mixture",
    "mlti",
    "models",
    "mr_activations",
    "mr_weights",
    "predict",
    "predict_distribution",
    "pretrain",
    "protonet",
    "query_dropout",
    "query_mixup",
    "regression",
    "reptile",
    "ridge",
    "save",
    "t_net",
    "taml",
    "task_prior",
    "weight_decay",
]
