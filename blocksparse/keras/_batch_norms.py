"""The batch norms of a model, wherever they are."""

import keras

from ._private import layers_within


def freeze_batch_norms(model: keras.Model, frozen: bool = True) -> list[keras.layers.BatchNormalization]:
    """Freezes, or unfreezes, every batch norm and returns them. Compile the model afterwards.

    A loop over `model.layers` misses those that `sparsify` has folded into a convolution, and those of nested models.

    >>> from blocksparse import sparsify
    >>> parts = keras.layers.Conv1D(8, 3, groups=2), keras.layers.BatchNormalization(), keras.layers.Flatten()
    >>> sparse = sparsify(keras.Sequential([keras.Input((5, 8)), *parts]), fold_batch_norm=True, verbose=False)
    >>> [norm.trainable for norm in freeze_batch_norms(sparse)]
    [False]
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"model must be a keras.Model, got {type(model).__name__}")
    norms = [layer for layer in layers_within(model) if isinstance(layer, keras.layers.BatchNormalization)]
    for norm in norms:
        norm.trainable = not frozen
    return norms
