"""The compiled TensorFlow ops. Importing this package registers them, their gradients and their vectorisation rules."""

from .._extras import naming_extras

with naming_extras():
    from . import batch_norm, gradients, onnx_export, prepared, vectorization
    from .convolution import HOST, Convolution, as_images, as_kernel_for
    from .epilogue import Epilogue

__all__ = [
    "HOST",
    "Convolution",
    "Epilogue",
    "as_images",
    "as_kernel_for",
    "batch_norm",
    "gradients",
    "onnx_export",
    "prepared",
    "vectorization",
]
