"""What a layer asks of a back end."""

from collections.abc import Callable
from ctypes import CDLL
from typing import Any, TypeVar

import keras
from keras import ops
from numpy.typing import NDArray

from ...core._c_api import DTYPES
from ...core._epilogue import Epilogue
from ...core._loans import Slot
from ...core._spec import Spec
from ...lut import ChannelMap, CudnnRule, Window

Shape = tuple[int | None, ...]
Function = TypeVar("Function", bound=Callable[..., Any])


class LayerOp:
    """The convolution of `window` over `kernel_map`, or its transpose. `options` are those of `Spec.for_any_size`."""

    spec: Spec  # for any size; `start` sets it
    can_follow_moves, follows_moves = True, False
    _slot: Slot | None = None

    def __init__(
        self,
        kernel_map: ChannelMap,
        window: Window,
        is_transposed: bool,
        data_format: str,
        cudnn_rule: CudnnRule | None,
        **options: Any,
    ) -> None:
        self.kernel_map, self.window, self.is_transposed = kernel_map, window, is_transposed
        self.channels_last, self.cudnn_rule, self.options = data_format == "channels_last", cudnn_rule, options
        self.data_format = data_format
        self.start()

    def move(self, kernel_map: ChannelMap, kernel: keras.Variable) -> None:
        """To a map of as many pairs. Traces that were made while it `follows_moves` get it, and no other may run on."""
        self.forget_traces()
        self.kernel_map = kernel_map
        self.start()
        if self._slot:
            self._slot.fill(self.spec.channel_tables)

    def token(self, glue: CDLL) -> bytes:
        """What stands for the channel tables in a trace that follows moves."""
        self._slot = self._slot or Slot(glue, self.spec.channel_tables)
        return self._slot.token

    def start(self) -> None:
        """Describes the op for the current map."""
        options: dict[str, Any] = {**self.options, "cudnn_rule": self.cudnn_rule}
        self.spec = Spec.for_any_size(self.kernel_map, self.window, self.data_format, **options)

    def __call__(self, images: Any, kernel: Any, epilogue: Epilogue, size: Shape, prepare: bool) -> Any:
        """`size` is that of the image that the window slides over. `prepare` says that the weights may come again."""
        raise NotImplementedError

    @staticmethod
    def gradients(function: Callable[[list[Any]], Any], arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """Of a function from tensors to a number, run eagerly. They are zero for the arrays that it ignores."""
        raise NotImplementedError

    @staticmethod
    def compiled(function: Function) -> Function:
        """For inference."""
        raise NotImplementedError

    def forget_traces(self) -> None:
        """Has those that do not follow moves traced again, where the framework can. Raises if one would be left."""

    # The rest is the same for every op. Only TensorFlow differs from these.

    @staticmethod
    def supports_jit() -> bool:
        return True

    @staticmethod
    def read(weight: Any) -> Any:
        return ops.convert_to_tensor(weight)

    @staticmethod
    def as_images(name: str, value: Any, rank: int) -> Any:
        tensor = ops.convert_to_tensor(value)
        if (dtype := dtype_of(tensor)) not in DTYPES:
            raise ValueError(f"{name} must be float32, float16, bfloat16 or float64, got {dtype}")
        return tensor

    @staticmethod
    def in_own_memory(value: Any) -> Any:
        """For a variable, so that the op need not look at its values to know that they are the same."""
        return value

    @staticmethod
    def can_normalise(images: Any, epsilon: float) -> bool:
        """Whether `normalise` takes such images in channels last, and is faster than Keras's batch norm."""
        return False

    @staticmethod
    def normalise(sums: Any, epilogue: Epilogue) -> tuple[Any, Any, Any]:
        """The epilogue, whose vectors are gamma and beta, by the batch's own mean and variance. Also gives those."""
        raise NotImplementedError

    @staticmethod
    def add_alike(first: Any, second: Any) -> Any:
        """Of tensors whose known sizes agree. It must not broadcast the others."""
        return first + second

    @staticmethod
    def left_as_python(function: Function) -> Function:
        return function

    @staticmethod
    def as_one_call(function: Function) -> Function:
        """For many small updates of variables."""
        return function


def dtype_of(tensor: Any) -> str:
    return str(keras.backend.standardize_dtype(tensor.dtype))


def finish(sums: Any, epilogue: Epilogue, channels_last: bool) -> Any:
    """The epilogue as stock ops, for a framework to differentiate."""
    wide = "float64" if dtype_of(sums) == "float64" else "float32"
    shape = (-1,) if channels_last else (-1, *[1] * (len(sums.shape) - 2))
    vectors = {name: ops.reshape(ops.cast(vector, wide), shape) for name, vector in epilogue.vectors.items()}
    values = ops.cast(sums, wide)
    if "bias" in vectors:
        values = values + vectors["bias"]
    if "variance" in vectors:
        gain = vectors.get("gamma", 1) * (vectors["variance"] + epilogue.epsilon) ** -0.5
        values = (values - vectors["mean"]) * gain + vectors.get("beta", 0)
    for residual in epilogue.residuals:
        values = values + ops.cast(residual, wide)
    slope = [epilogue.negative_slope] * (epilogue.activation == "leaky_relu")
    return ops.cast(getattr(keras.activations, epilogue.activation)(values, *slope), dtype_of(sums))
