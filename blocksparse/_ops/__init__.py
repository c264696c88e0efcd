"""The compiled TensorFlow ops. Importing this package registers them, their gradients and their vectorisation rules."""

from . import gradients, vectorization
from .convolution import HOST, Convolution, as_images

__all__ = ["HOST", "Convolution", "as_images", "gradients", "vectorization"]
