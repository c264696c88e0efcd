"""From a trained Keras model to a block-sparse one, and back."""

from ..pruning import LayerReport, Report
from ._batch_norms import freeze_batch_norms
from ._callback import GradualPruning
from ._densify import densify
from ._inference import for_inference
from ._recover import recover
from ._regrowth import PruneAndRegrow
from ._sparsify import sparsify

__all__ = [
    "GradualPruning",
    "LayerReport",
    "PruneAndRegrow",
    "Report",
    "densify",
    "for_inference",
    "freeze_batch_norms",
    "recover",
    "sparsify",
]
