"""All that we take from Keras's private modules. `setup.py` bounds Keras's version because of this file."""

from keras.src.activations.activations import ReLU as ReluOperation
from keras.src.backend import compute_output_spec
from keras.src.models import Functional
from keras.src.ops import nn as operations
from keras.src.ops.numpy import Add as AddOperation

__all__ = ["AddOperation", "Functional", "ReluOperation", "compute_output_spec", "operations"]
