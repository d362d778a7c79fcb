"""Gradient surgery, task sampling, example ordering and grafting for Optax."""

from optax_surgery._autodiff.differentiation import (
    value_and_example_grads,
    value_and_task_grads,
)
from optax_surgery._autodiff.example_weights import example_weights
from optax_surgery._autodiff.mixed import value_and_mixed_grads
from optax_surgery._autodiff.shared_mask import shared_mask
from optax_surgery._autodiff.task_losses import task_means
from optax_surgery._balancing.balancer import BalancerState, LossBalancer
from optax_surgery._balancing.doremi import doremi
from optax_surgery._balancing.dwa import dwa
from optax_surgery._balancing.famo import famo
from optax_surgery._balancing.learned_scales import imtl_l, uncertainty_weighting
from optax_surgery._balancing.loss_budget import loss_budget
from optax_surgery._balancing.rays import cosmos, pbi
from optax_surgery._balancing.scalarizations import (
    geometric_mean,
    random_loss_weights,
    smooth_tchebycheff,
)
from optax_surgery._diagnostics.findings import Survey
from optax_surgery._diagnostics.metrics import metrics
from optax_surgery._diagnostics.survey import survey
from optax_surgery._grafting import graft
from optax_surgery._multitask.method import Aggregator
from optax_surgery._multitask.methods.aligned_mtl import aligned_mtl
from optax_surgery._multitask.methods.cagrad import cagrad
from optax_surgery._multitask.methods.coordinatewise import graddrop, trimmed_mean
from optax_surgery._multitask.methods.doge import doge
from optax_surgery._multitask.methods.dual_cone import dualproj, upgrad
from optax_surgery._multitask.methods.equal_angles import conflict_free, imtl_g
from optax_surgery._multitask.methods.equal_norms import equal_norms
from optax_surgery._multitask.methods.excess_mtl import excess_mtl
from optax_surgery._multitask.methods.fairgrad import fairgrad, nash_mtl
from optax_surgery._multitask.methods.gradnorm import gradnorm
from optax_surgery._multitask.methods.krum import krum
from optax_surgery._multitask.methods.linear import (
    average,
    random_weights,
    weighted_sum,
)
from optax_surgery._multitask.methods.mgda import mgda
from optax_surgery._multitask.methods.pcd import pcd
from optax_surgery._multitask.methods.pcgrad import gradvac, pcgrad, ppcgrad
from optax_surgery._multitask.methods.two_batches import modo, sdmgrad
from optax_surgery._multitask.methods.weight_by_gram import weight_by_gram
from optax_surgery._multitask.wrappers.amortized import amortized
from optax_surgery._multitask.wrappers.crmogm import crmogm
from optax_surgery._multitask.wrappers.features import FeatureSurgery, feature_surgery
from optax_surgery._multitask.wrappers.gradient_balancer import (
    GradientBalancer,
    gradient_balancer,
)
from optax_surgery._multitask.wrappers.measure_on import measure_on
from optax_surgery._multitask.wrappers.multi_steps import multi_steps
from optax_surgery._multitask.wrappers.penalties import with_penalties
from optax_surgery._multitask.wrappers.per_leaf import per_leaf
from optax_surgery._multitask.wrappers.shared_only import shared_only
from optax_surgery._ordering.epochs import epoch_batches, example_order, next_epoch
from optax_surgery._ordering.features import herding_order
from optax_surgery._ordering.grab import grab
from optax_surgery._ordering.herding import herding_bound
from optax_surgery._ordering.pairs import cd_grab, pair_grab
from optax_surgery._ordering.reshuffle import reshuffle
from optax_surgery._ordering.tokens import token_order
from optax_surgery._rows.explain import explain_lazy
from optax_surgery._rows.geometry import TaskStats
from optax_surgery._rows.products import (
    combine,
    gram,
    inner,
    is_factored,
    row_norms,
    sketch,
    task_stats,
    to_dense,
)
from optax_surgery._sampling.config import task_sampler
from optax_surgery._sampling.sampler import TaskSampler
from optax_surgery._sampling.samplers import (
    annealing_sampler,
    proportional_sampler,
    staged_sampler,
    uniform_sampler,
    unimax_sampler,
)
from optax_surgery._sampling.selection import Selection
from optax_surgery._sampling.steering.feed import SteeredFeed, steered_feed
from optax_surgery._sampling.steering.mixture import SteeredMixture, steered_mixture
from optax_surgery._training.carry_over import carry_over
from optax_surgery._training.checkpoints import restore
from optax_surgery._training.train_state import apply_gradients
from optax_surgery._training.trees import (
    grad_accumulate,
    grad_sum_minibatch,
    weight_mask,
    zero_grad_like,
)

__version__ = "0.2.0"

__all__ = [
    "Aggregator",
    "BalancerState",
    "FeatureSurgery",
    "GradientBalancer",
    "LossBalancer",
    "Selection",
    "SteeredFeed",
    "SteeredMixture",
    "Survey",
    "TaskSampler",
    "TaskStats",
    "aligned_mtl",
    "amortized",
    "annealing_sampler",
    "apply_gradients",
    "average",
    "cagrad",
    "carry_over",
    "cd_grab",
    "combine",
    "conflict_free",
    "cosmos",
    "crmogm",
    "doge",
    "doremi",
    "dualproj",
    "dwa",
    "epoch_batches",
    "equal_norms",
    "example_order",
    "example_weights",
    "excess_mtl",
    "explain_lazy",
    "fairgrad",
    "famo",
    "feature_surgery",
    "geometric_mean",
    "grab",
    "grad_accumulate",
    "grad_sum_minibatch",
    "graddrop",
    "gradient_balancer",
    "gradnorm",
    "gradvac",
    "graft",
    "gram",
    "herding_bound",
    "herding_order",
    "imtl_g",
    "imtl_l",
    "inner",
    "is_factored",
    "krum",
    "loss_budget",
    "measure_on",
    "metrics",
    "mgda",
    "modo",
    "multi_steps",
    "nash_mtl",
    "next_epoch",
    "pair_grab",
    "pbi",
    "pcd",
    "pcgrad",
    "per_leaf",
    "ppcgrad",
    "proportional_sampler",
    "random_loss_weights",
    "random_weights",
    "reshuffle",
    "restore",
    "row_norms",
    "sdmgrad",
    "shared_mask",
    "shared_only",
    "sketch",
    "smooth_tchebycheff",
    "staged_sampler",
    "steered_feed",
    "steered_mixture",
    "survey",
    "task_means",
    "task_sampler",
    "task_stats",
    "to_dense",
    "token_order",
    "trimmed_mean",
    "uncertainty_weighting",
    "uniform_sampler",
    "unimax_sampler",
    "upgrad",
    "value_and_example_grads",
    "value_and_mixed_grads",
    "value_and_task_grads",
    "weight_by_gram",
    "weight_mask",
    "weighted_sum",
    "with_penalties",
    "zero_grad_like",
]
