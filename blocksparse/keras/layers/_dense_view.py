"""The kernel as a Keras wrapper, such as `SpectralNormalization`, expects to find it."""

from typing import Any

import keras
from keras import ops

from ._kernel_layout import KernelLayout


class DenseView:
    """Reads and assigns a flat kernel in Keras's layout. What is assigned outside the blocks is dropped."""

    def __init__(self, flat: keras.Variable, layout: KernelLayout) -> None:
        self._flat, self._layout = flat, layout
        self.shape, self.ndim, self.dtype = layout.dense_shape, len(layout.dense_shape), flat.dtype

    @property
    def value(self) -> Any:
        return self._layout.to_dense(ops.convert_to_tensor(self._flat))

    def assign(self, value: Any) -> None:
        if tuple(value.shape) != self.shape:
            raise ValueError(f"the kernel must have shape {self.shape}, got {tuple(value.shape)}")
        self._flat.assign(self._layout.to_flat(ops.cast(value, self.dtype)))

    def assign_add(self, value: Any) -> None:
        self.assign(self.value + value)

    def assign_sub(self, value: Any) -> None:
        self.assign(self.value - value)

    def numpy(self) -> Any:
        return ops.convert_to_numpy(self.value)

    # How NumPy, which serves PyTorch too, JAX and TensorFlow each ask for the value.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.numpy().astype(dtype or self.dtype)

    def __jax_array__(self) -> Any:
        return self.value

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return ops.convert_to_tensor(self.value, dtype)


def _on_value(operator: str) -> Any:
    return lambda view, *others: getattr(view.value, operator)(*others)


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "neg", "abs", "getitem"):
    setattr(DenseView, f"__{_name}__", _on_value(f"__{_name}__"))
