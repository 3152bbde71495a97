"""The public names of `import metadeconf as md`."""

from metadeconf import data, models, tools
from metadeconf._engine.assembly import learner
from metadeconf._engine.exporting import weights
from metadeconf._engine.inference import adapt, predict, predict_distribution
from metadeconf._engine.initialization import init
from metadeconf._engine.outer_loop import meta_loss, meta_step
from metadeconf._engine.parameters import optimizer_groups, parameters, with_parameters
from metadeconf.audit.effects import Effect
from metadeconf.audit.estimate import Estimate
from metadeconf.audit.evaluation import evaluate
from metadeconf.audit.paired import audit_training
from metadeconf.audit.report import Report
from metadeconf.audit.single_model import audit_predictor, memorization_report
from metadeconf.backbones.anil import anil
from metadeconf.backbones.cavia import cavia
from metadeconf.backbones.gaussian_process import gaussian_process
from metadeconf.backbones.imaml import imaml
from metadeconf.backbones.in_context import in_context
from metadeconf.backbones.maml import maml
from metadeconf.backbones.meta_sgd import meta_sgd
from metadeconf.backbones.mixture import mixture
from metadeconf.backbones.protonet import protonet
from metadeconf.backbones.reptile import reptile
from metadeconf.backbones.ridge import ridge
from metadeconf.backbones.t_net import t_net
from metadeconf.backbones.task_prior import task_prior
from metadeconf.base.closed_form import ClosedForm
from metadeconf.base.contexts import InnerStep, Layout, Output, Pass, TaskContext
from metadeconf.base.custom_objectives import model_objective, objective
from metadeconf.base.episodes import Episodes, Rows, label_weights, masked_mean
from metadeconf.base.errors import DivergenceError, InputError
from metadeconf.base.head import Head, HeadContext
from metadeconf.base.learner import InnerLoop, Learner
from metadeconf.base.model import Linear, Model, Taps
from metadeconf.base.objectives import Objective, classification, regression
from metadeconf.base.parts import Backbone, Need, Regularizer
from metadeconf.base.predictive import Gaussians
from metadeconf.base.state import Adapted, State
from metadeconf.base.step_weights import annealed_weights
from metadeconf.data.loaders import let_pytorch_collate_rows
from metadeconf.data.pretraining import pretrain
from metadeconf.gp import likelihoods
from metadeconf.gp.linear_algebra import solve_symmetric, whitener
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
from metadeconf.training.storage import load, save
from metadeconf.training.train import train

let_pytorch_collate_rows()

__all__ = [
    "Adapted",
    "Backbone",
    "ClosedForm",
    "DivergenceError",
    "Effect",
    "Episodes",
    "Estimate",
    "Gaussians",
    "Head",
    "HeadContext",
    "InnerLoop",
    "InnerStep",
    "InputError",
    "Layout",
    "Learner",
    "Linear",
    "Model",
    "Need",
    "Objective",
    "Output",
    "Pass",
    "Regularizer",
    "Report",
    "Rows",
    "State",
    "Taps",
    "TaskContext",
    "adapt",
    "anil",
    "annealed_weights",
    "audit_predictor",
    "audit_training",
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
    "in_context",
    "init",
    "input_scale",
    "label_scale",
    "label_shift",
    "label_shuffle",
    "label_weights",
    "learner",
    "likelihoods",
    "load",
    "maml",
    "masked_mean",
    "memorization_report",
    "meta_dropout",
    "meta_loss",
    "meta_sgd",
    "meta_step",
    "metamix",
    "mixture",
    "mlti",
    "model_objective",
    "models",
    "mr_activations",
    "mr_weights",
    "objective",
    "optimizer_groups",
    "parameters",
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
    "solve_symmetric",
    "t_net",
    "taml",
    "task_prior",
    "tools",
    "train",
    "weight_decay",
    "weights",
    "whitener",
    "with_parameters",
]
