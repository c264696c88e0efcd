"""The image tables that the core derives for a size that the planner never saw."""

import ctypes

from blocksparse.core._c_api import ConvolutionSpec, PlanInfo, Window, bytes_of, core


def derived_image_tables(channel_bytes, axes):
    """`axes` holds three rows with the fields of `lut.Axis`."""
    window, input_size = Window(), (ctypes.c_int64 * 3)()
    for index, axis in enumerate(axes):
        inputs, outputs, taps, stride, dilation, before = map(int, axis)
        input_size[index] = inputs
        window.filter_size[index], window.strides[index], window.dilations[index] = taps, stride, dilation
        window.padding[index][:] = before, (outputs - 1) * stride + (taps - 1) * dilation + 1 - before - inputs
    handle, info = ctypes.c_void_p(), PlanInfo()
    core().bs_convolution_create(ConvolutionSpec(bytes_of(channel_bytes), window=ctypes.pointer(window)), handle)
    try:
        core().bs_plan_describe(handle, input_size, info)
        return ctypes.string_at(info.image_tables.data, info.image_tables.size)
    finally:
        core().bs_convolution_destroy(handle)
