"""The compiled TensorFlow ops. Importing this package registers them and their gradients."""

from . import gradients
from .convolution import Convolution, as_images

__all__ = ["Convolution", "as_images", "gradients"]
