"""The Keras layers, and all that converts, prunes and trains Keras models."""

from .._extras import naming_extras

with naming_extras():
    from ._batch_norms import freeze_batch_norms
    from ._inference import for_inference
    from .conversion._densify import densify
    from .conversion._holders import Converted as Converted  # for files only
    from .conversion._sparsify import sparsify
    from .layers import BlocksparseConv, BlocksparseConvTranspose
    from .training._gradual import GradualPruning
    from .training._recover import recover
    from .training._regrowth import PruneAndRegrow

__all__ = [
    "BlocksparseConv",
    "BlocksparseConvTranspose",
    "GradualPruning",
    "PruneAndRegrow",
    "densify",
    "for_inference",
    "freeze_batch_norms",
    "recover",
    "sparsify",
]
