"""A convolution as every front end hands it to the core. src/tensorflow/ops.cc describes the fields."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from ..lut import ChannelMap, CudnnRule, Plan, Window, channel_bytes, route, route_bytes
from ._cudnn_options import DEFAULT_PREFERENCE, DEFAULT_WORKSPACE_BYTE_LIMIT


@dataclass(frozen=True, repr=False)
class Spec:
    channel_tables: bytes
    image_tables: bytes
    filter_size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str
    explicit_paddings: tuple[int, ...]
    data_format: str
    route_tables: bytes
    cudnn_prefer: str = DEFAULT_PREFERENCE
    workspace_byte_limit: int = DEFAULT_WORKSPACE_BYTE_LIMIT
    algorithm: str = "auto"

    @classmethod
    def for_plan(
        cls,
        plan: Plan,
        data_format: str,
        cudnn_prefer: str = DEFAULT_PREFERENCE,
        workspace_byte_limit: int = DEFAULT_WORKSPACE_BYTE_LIMIT,
        algorithm: str = "auto",
    ) -> Self:
        """Runs on the plan's tables, and so on its image size alone."""
        axes = plan.geometry.axes
        return cls(
            channel_tables=plan.channel_bytes,
            image_tables=plan.image_bytes,
            filter_size=tuple(axis.filter_size for axis in axes),
            strides=tuple(axis.stride for axis in axes),
            dilations=tuple(axis.dilation for axis in axes),
            padding="EXPLICIT",
            explicit_paddings=tuple(side for pair in plan.geometry.padding for side in pair),
            data_format=data_format,
            route_tables=plan.route_bytes,
            cudnn_prefer=cudnn_prefer,
            workspace_byte_limit=workspace_byte_limit,
            algorithm=algorithm,
        )

    @classmethod
    def for_any_size(
        cls,
        channel_map: ChannelMap,
        window: Window,
        data_format: str,
        *,
        cudnn_rule: CudnnRule | None = None,
        **options: Any,
    ) -> Self:
        """Leaves the image tables to the core, which derives them for each size. `options` are fields with defaults."""
        unused = 3 - window.rank
        pairs = () if window.padding == "same" else ((0, 0),) * unused + window.padding
        return cls(
            channel_tables=channel_bytes(channel_map),
            image_tables=b"",
            filter_size=(1,) * unused + window.filter_size,
            strides=(1,) * unused + window.strides,
            dilations=(1,) * unused + window.dilations,
            padding="EXPLICIT" if pairs else "SAME",
            explicit_paddings=tuple(side for pair in pairs for side in pair),
            data_format=data_format,
            route_tables=route_bytes(channel_map, route(channel_map, window.taps, cudnn_rule)),
            **options,
        )

    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def channels_last(self) -> bool:
        return self.data_format == "channels_last"

    def on_one_position(self) -> Self:
        """The same channel map with one tap, for channels-last images of shape (1, 1, channels)."""
        ones = (1, 1, 1)
        unrouted = replace(self, image_tables=b"", route_tables=b"", data_format="channels_last")
        return replace(unrouted, filter_size=ones, strides=ones, dilations=ones, padding="SAME", explicit_paddings=())

    def output_length(self, axis: int, length: Any) -> Any:
        """For a compiler's symbolic size, which the core cannot take. `axis` counts from the end: -1 is the last."""
        if self.padding == "SAME":
            return (length - 1) // self.strides[axis] + 1
        padded = length + self.explicit_paddings[2 * axis] + self.explicit_paddings[2 * axis + 1]
        return (padded - (self.filter_size[axis] - 1) * self.dilations[axis] - 1) // self.strides[axis] + 1

    def __repr__(self) -> str:
        return f"{type(self).__name__}(filter_size={self.filter_size}, strides={self.strides})"
