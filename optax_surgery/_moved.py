"""Keeps pickled states loadable: a pickle names the module in which its class was."""

import importlib
import sys
import types
from typing import Any

# Where classes were in some release, where they are, and their names.
_MOVED = """
    _linen_boxes _core.linen_boxes PartitionedRows LogicallyPartitionedRows _of_rows
    _mixture_weights _core.mixture_weights MixtureMemory
    _multitask.amortized _multitask.wrappers.amortized AmortizedState AverageGram
    _multitask.crmogm _multitask.wrappers.crmogm CRMOGMState
    _multitask.excess_mtl _multitask.methods.excess_mtl ExcessMTLState
    _multitask.graddrop _multitask.methods.graddrop GradDropState
    _multitask.gradnorm _multitask.methods.gradnorm GradNormMemory
    _multitask.gradvac _multitask.methods.gradvac GradVacMemory
    _multitask.linear _multitask.methods.linear LinearState RandomWeightsState
    _multitask.multi_steps _multitask.wrappers.multi_steps MultiStepsState
    _multitask.pcd _multitask.methods.pcd PCDMemory
    _multitask.pcgrad _multitask.methods.pcgrad PCGradMemory
    _multitask.shared _multitask.wrappers.shared_only SharedOnlyState
    _multitask.two_batches _multitask.methods.two_batches TwoBatchState
    _stacked _rows
    _stacked.geometry _rows.geometry TaskStats
"""


def _alias(old: str, new: str, *names: str) -> None:
    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(name)
        # Only now, since one of the modules needs Flax.
        return getattr(importlib.import_module(f"optax_surgery.{new}"), name)

    module = types.ModuleType(f"optax_surgery.{old}")
    vars(module)["__getattr__"] = find
    sys.modules[module.__name__] = module


for _line in _MOVED.strip().splitlines():
    _alias(*_line.split())
