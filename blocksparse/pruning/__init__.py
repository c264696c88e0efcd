"""Chooses which blocks of a model's convolutions to keep. Arrays go in and come out, so any framework can use it.

>>> import numpy as np
>>> weights = np.random.default_rng(0).standard_normal((3, 3, 64, 64))
>>> (choice,) = Pruning(density=0.25).choose([Kernel(weights)])
>>> choice.channel_map
ChannelMap(4 blocks, 64 -> 64 channels, density 0.25)
"""

from ..graph._kernel import Kernel
from ._choice import Choice, Pruning
from ._gradual import GradualMasks, Schedule
from ._measurements import Measurements
from ._report import LayerReport, Report

__all__ = ["Choice", "GradualMasks", "Kernel", "LayerReport", "Measurements", "Pruning", "Report", "Schedule"]
