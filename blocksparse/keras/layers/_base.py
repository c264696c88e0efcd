"""What block-sparse convolution layers share, whichever way they run: their arguments and their call."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np

from ...core import _cudnn_options
from ...core._algorithms import read_algorithm
from ...core._epilogue import Epilogue
from ...lut import ChannelMap, CudnnRule, Window
from ...lut.integers import integers, is_sequence
from ...lut.routing import read_rule
from ..backends import BACKENDS, LayerOp, Shape, op_class
from ..backends._common import dtype_of
from . import _activations, _batch_norm
from ._flat_kernel import FlatKernelLayer, read_uncast
from ._kernel_functions import flat_constraint, flat_initializer, flat_regularizer
from ._kernel_layout import KernelLayout
from ._kernel_variable import KernelVariable
from ._overrides import overridden

# Importing it registers the ops, which an exported model needs. On another back end, making a layer is the error.
_OP = op_class() if keras.config.backend() in BACKENDS else LayerOp


# Once a layer is built, the first give its weights their meaning, and the second are part of its op.
_FIXED = ("channel_map", "kernel_size", "data_format")
_IN_THE_OP = (
    *("strides", "dilation_rate", "padding", "output_padding"),
    *("algorithm", "cudnn_prefer", "workspace_byte_limit", "cudnn_rule"),
)
_ROUNDED = (("float32", "float16"), ("float32", "bfloat16"))


class BaseConv(FlatKernelLayer):
    """A subclass supplies `_kernel_map` and `_output_size`."""

    _is_transposed = False
    _output_places: list[int] | None = None  # where `sparsify` has put each of the old layer's outputs, if it moved any

    def __init__(
        self,
        channel_map: Any,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: Any = "valid",
        data_format: str | None = None,
        dilation_rate: int | Sequence[int] = 1,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        *,
        batch_norm: keras.layers.BatchNormalization | None = None,
        cudnn_prefer: str = _cudnn_options.DEFAULT_PREFERENCE,
        workspace_byte_limit: int = _cudnn_options.DEFAULT_WORKSPACE_BYTE_LIMIT,
        cudnn_rule: CudnnRule | None = None,
        algorithm: str = "auto",
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        **kwargs: Any,
    ) -> None:
        supports_jit = op_class().supports_jit()
        super().__init__(lora_rank, lora_alpha, activity_regularizer=activity_regularizer, **kwargs)
        self.channel_map = ChannelMap.of(channel_map)
        self.kernel_size = _number_or_tuple("kernel_size", kernel_size)
        self.strides = _number_or_tuple("strides", strides)
        self.dilation_rate = _number_or_tuple("dilation_rate", dilation_rate)
        self.padding = _read_padding(padding)
        self.data_format = _read_data_format(data_format)
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)
        self.batch_norm = _batch_norm.read(batch_norm)
        self.cudnn_prefer = _cudnn_options.read_preference(cudnn_prefer)
        self.workspace_byte_limit = _cudnn_options.read_workspace_byte_limit(workspace_byte_limit)
        # None is saved as it is, so that a model follows later releases' thresholds.
        self.cudnn_rule = None if cudnn_rule is None else read_rule(cudnn_rule)
        self.algorithm = read_algorithm(algorithm)
        if not supports_jit:
            self.supports_jit = False

        # The rank comes with the input, but arguments that fit no rank can fail now.
        self._window_in(self._implied_rank())

    @property
    def filters(self) -> int:
        """The number of output channels, under Keras's name for it."""
        return self.channel_map.out_channels

    @property
    def output(self) -> Any:
        """The symbolic output. Its channels are in the old layer's order, even if `sparsify` has reordered them."""
        return super().output if self._output_places is None else self._output_in_old_order

    @cached_property
    def _output_in_old_order(self) -> Any:
        axis = -1 if self.data_format == "channels_last" else 1
        return keras.ops.take(super().output, np.array(self._output_places), axis)

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "_op" in vars(self)
        if is_built and name in _FIXED and value != getattr(self, name):
            raise AttributeError(
                f"layer {self.name!r} is built, and its weights belong to its {name}. Make a new layer, and give it "
                "set_dense_kernel(old.dense_kernel(), drop=True)"
            )
        super().__setattr__(name, value)
        if is_built and name in _IN_THE_OP:
            self._describe_op()

    def build(self, input_shape: Shape) -> None:
        output_shape = self.compute_output_shape(input_shape)
        self.rank = len(input_shape) - 2
        self._kernel_layout = layout = KernelLayout(self._kernel_map(), self._kernel_window(self.rank).filter_size)
        self._describe_op()
        channel_axis = -1 if self.data_format == "channels_last" else 1
        self.input_spec = keras.InputSpec(ndim=self.rank + 2, axes={channel_axis: self.channel_map.in_channels})
        initializer = flat_initializer(self.kernel_initializer, layout)
        kernel = KernelVariable(initializer, (layout.size,), self.variable_dtype, name="kernel")
        kernel.kernel_layout = layout
        kernel.regularizer = flat_regularizer(self.kernel_regularizer, layout)
        kernel.constraint = flat_constraint(self.kernel_constraint, layout)
        self.kernel = kernel  # Keras tracks it from here on
        kernel.trainable = self.trainable
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=(self.filters,),
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )
        if self.batch_norm is not None:
            _batch_norm.build(self.batch_norm, output_shape, channel_axis)
        if self.lora_rank:
            self.enable_lora(self.lora_rank, self.lora_alpha)

    @_OP.left_as_python
    def call(self, inputs: Any, training: bool | None = None, *, residual: Any = None) -> Any:
        """`activation(batch_norm(convolution(inputs) + bias) + residual)`."""
        images = self._op.as_images("inputs", inputs, self.rank + 2)
        residual = None if residual is None else self._op.as_images("residual", residual, self.rank + 2)
        self._check_residual(images, residual)
        kernel, dtype = self._read_kernel(), dtype_of(images)
        # The op rounds float32 to half precision itself, and only once if it prepares the weights.
        if dtype_of(kernel) != dtype and (dtype_of(kernel), dtype) not in _ROUNDED:
            kernel = keras.ops.cast(kernel, dtype)
        vectors, epsilon = {} if self.bias is None else {"bias": read_uncast(self.bias)}, 0.0

        if self.batch_norm is not None:
            if training and self.batch_norm.trainable:  # the batch's own statistics need all the sums first
                convolve = partial(self._convolve, images, kernel)
                return _batch_norm.train(self.batch_norm, images, convolve, vectors, residual, self.activation)
            vectors |= {name: read_uncast(weight) for name, weight in _batch_norm.weights(self.batch_norm).items()}
            epsilon = self.batch_norm.epsilon

        linear = Epilogue(vectors, residual, epsilon=epsilon)
        prepare = not (training is True and self.trainable) and not self.lora_enabled
        if whole := _activations.fuse(linear, self.activation, dtype):
            return self._convolve(images, kernel, whole, prepare)
        return self.activation(self._convolve(images, kernel, linear, prepare))

    def rematerialized_call(self, layer_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """In a graph, TensorFlow recomputes only functions whose arguments are all positional tensors."""

        def call(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(self.call).bind(*args, **kwargs).arguments
            tensors = {
                name: value for name, value in given.items() if keras.ops.is_tensor(value) and name != "training"
            }

            def positional(*values: Any) -> Any:
                return layer_call(**given | dict(zip(tensors, values, strict=True)))

            return super(BaseConv, self).rematerialized_call(positional, *tensors.values())(*tensors.values())

        return call

    def compute_output_spec(self, inputs: Any, training: bool | None = None, *, residual: Any = None) -> Any:
        self._check_residual(inputs, residual)
        return super().compute_output_spec(inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        shape = tuple(input_shape)
        if not 3 <= len(shape) <= 5:
            raise ValueError(f"inputs must have rank 3 to 5, got rank {len(shape)} in shape {shape}")
        last = self.data_format == "channels_last"
        channels = shape[-1 if last else 1]
        if channels not in (None, self.channel_map.in_channels):
            raise ValueError(
                f"inputs must have the map's {self.channel_map.in_channels} channels, got {channels} in "
                f"{self.data_format} shape {shape}"
            )
        size = self._output_size(self._kernel_window(len(shape) - 2), self._image_size(shape))
        return (shape[0], *size, self.filters) if last else (shape[0], self.filters, *size)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "channel_map": self.channel_map.to_config(),
            "kernel_size": self.kernel_size,
            "strides": self.strides,
            "padding": self.padding,
            "data_format": self.data_format,
            "dilation_rate": self.dilation_rate,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
            "bias_regularizer": keras.regularizers.serialize(self.bias_regularizer),
            "activity_regularizer": keras.regularizers.serialize(self.activity_regularizer),
            "kernel_constraint": keras.constraints.serialize(self.kernel_constraint),
            "bias_constraint": keras.constraints.serialize(self.bias_constraint),
            "batch_norm": keras.saving.serialize_keras_object(self.batch_norm),
            "cudnn_prefer": self.cudnn_prefer,
            "workspace_byte_limit": self.workspace_byte_limit,
            "cudnn_rule": None if self.cudnn_rule is None else asdict(self.cudnn_rule),
            "algorithm": self.algorithm,
            **({"output_places": self._output_places} if self._output_places else {}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        objects: dict[str, Any] = {"channel_map": ChannelMap.from_config(config.get("channel_map"))}
        if isinstance(rule := config.get("cudnn_rule"), dict):
            objects["cudnn_rule"] = CudnnRule(**rule)
        if isinstance(norm := config.get("batch_norm"), dict):
            objects["batch_norm"] = keras.saving.deserialize_keras_object(norm)
        arguments = config | objects
        places = arguments.pop("output_places", None)
        layer = super().from_config(arguments)
        vars(layer)["_output_places"] = places  # Keras would wrap a list to track it
        return layer

    def _describe_op(self) -> None:
        self._window = self._kernel_window(self.rank)
        self._op = self._op_for(self._kernel_layout.channel_map)

    def _op_for(self, kernel_map: ChannelMap) -> LayerOp:
        options = {
            name: getattr(self, name) for name in ("cudnn_rule", "cudnn_prefer", "workspace_byte_limit", "algorithm")
        }
        return op_class()(kernel_map, self._window, self._is_transposed, self.data_format, **options)

    def _move_blocks(self, kernel_map: ChannelMap) -> None:
        self._op.move(kernel_map, self._stored_kernel)  # first, since it may refuse
        self.__dict__["channel_map"] = kernel_map.transposed() if self._is_transposed else kernel_map
        self._kernel_layout = self._stored_kernel.kernel_layout = KernelLayout(kernel_map, self._window.filter_size)

    def _standing_in(self, kernel_map: ChannelMap, kernel: Any) -> AbstractContextManager[None]:
        """Meanwhile its calls run another map, with that flat kernel."""
        return overridden(self, _op=self._op_for(kernel_map), _read_kernel=lambda: kernel)

    def _kernel_window(self, rank: int) -> Window:
        """The window of the convolution from the inputs of `_kernel_map` to its outputs."""
        return self._window_in(rank)

    def _output_size(self, window: Window, image_size: Shape) -> Shape:
        raise NotImplementedError

    def _convolve(self, images: Any, kernel: Any, epilogue: Epilogue, prepare: bool = False) -> Any:
        size = self._image_size(tuple(images.shape))
        return self._op(
            images, kernel, epilogue, self._output_size(self._window, size) if self._is_transposed else size, prepare
        )

    def _check_residual(self, inputs: Any, residual: Any) -> None:
        """For real tensors or Keras's symbolic ones. The op checks the sizes that are not known yet."""
        if residual is None:
            return
        if not hasattr(residual, "shape"):
            raise ValueError(f"residual must be one tensor, got {residual!r}")
        given, added = (tuple(n if isinstance(n, int) else None for n in own.shape) for own in (inputs, residual))
        shape = self.compute_output_shape(given)
        sizes = zip(shape, added, strict=False)
        if len(shape) != len(residual.shape) or any(None not in pair and pair[0] != pair[1] for pair in sizes):
            raise ValueError(f"residual must have the output's shape, {shape}, got {residual.shape}")
        if residual.dtype != inputs.dtype:
            raise ValueError(f"residual must have the inputs' dtype, {inputs.dtype!r}, got {residual.dtype!r}")

    def _image_size(self, shape: Shape) -> Shape:
        return shape[1:-1] if self.data_format == "channels_last" else shape[2:]

    def _implied_rank(self, *more_arguments: Any) -> int:
        """The rank that an argument with an entry for each axis implies, or else 1."""
        arguments = self.kernel_size, self.strides, self.dilation_rate, self.padding, *more_arguments
        return next((len(value) for value in arguments if isinstance(value, tuple)), 1)

    def _window_in(self, rank: int) -> Window:
        for name in ("kernel_size", "strides", "dilation_rate", "padding"):
            if isinstance(value := getattr(self, name), tuple) and len(value) != rank:
                raise ValueError(
                    f"{name} must have an entry for each of the {rank} image axes of inputs of rank {rank + 2}, "
                    f"got {value}"
                )
        if self.padding == "causal" and rank != 1:
            raise ValueError(f'padding "causal" needs 1 image axis, got {rank}')
        return Window(integers("kernel_size", self.kernel_size, rank), self.strides, self.dilation_rate, self.padding)


def _number_or_tuple(name: str, value: Any) -> int | tuple[int, ...]:
    numbers = integers(name, value)
    return numbers if is_sequence(value) else numbers[0]


def _read_padding(padding: Any) -> Any:
    """A name, a number for every side, or a (before, after) pair for each axis."""
    if isinstance(padding, str):
        if padding.lower() not in ("valid", "same", "causal"):
            raise ValueError(f'padding must be "valid", "same", "causal" or ((before, after), ...), got {padding!r}')
        return padding.lower()
    if not is_sequence(padding):
        return Window(1, padding=padding).padding[0][0]
    if not 1 <= len(padding) <= 3:
        raise ValueError(f"padding must have an entry for each of 1 to 3 image axes, got {padding!r}")
    return Window([1] * len(padding), padding=padding).padding


def _read_data_format(data_format: Any) -> str:
    name = str(keras.config.image_data_format() if data_format is None else data_format).lower()
    if name not in ("channels_last", "channels_first"):
        raise ValueError(f'data_format must be "channels_last" or "channels_first", got {data_format!r}')
    return name
