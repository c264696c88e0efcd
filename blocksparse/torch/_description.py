"""All that an op must know of its convolution, as a string, so that a traced program runs in any process.

The text is the version, a colon, and then Base64 of zlib of a line of JSON and the map's words, as `_saved_maps` has
them.
"""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np

from ..core._spec import Spec
from ..lut import ChannelMap, CudnnRule, Window
from . import _saved_maps

_VERSION = "1"


class Description(NamedTuple):
    kernel_map: ChannelMap  # its outputs and inputs are the first two axes of the weight
    window: Window
    groups: int | None  # of a weight in PyTorch's shape; None for the core's flat filter
    options: Mapping[str, Any]  # of `Spec.for_any_size`
    cudnn_rule: CudnnRule | None = None
    is_linear: bool = False  # the weight has no axes for taps, and results have their channels last

    @property
    def kernel_size(self) -> tuple[int, ...]:
        return () if self.is_linear else self.window.filter_size

    def spec_on(self, kernel_map: ChannelMap) -> Spec:
        return Spec.for_any_size(kernel_map, self.window, "channels_first", cudnn_rule=self.cudnn_rule, **self.options)

    def write(self) -> str:
        rule = self.cudnn_rule and astuple(self.cudnn_rule)
        head = json.dumps([astuple(self.window), dict(self.options), rule], sort_keys=True, default=int)
        words = _saved_maps.words_of(self.kernel_map, self.kernel_size, self.groups or 0).astype("<i4")
        body = zlib.compress(head.encode() + b"\n" + words.tobytes())
        return f"{_VERSION}:{base64.b64encode(body).decode()}"

    @classmethod
    def read(cls, text: str) -> "Description":
        version, _, body = text.partition(":")
        if version != _VERSION:
            raise ValueError(
                f"this block-sparse convolution was traced in format {version[:8]!r}, but this release reads "
                f"{_VERSION!r}; upgrade blocksparse, or trace the model again"
            )
        try:
            head, _, words = zlib.decompress(base64.b64decode(body)).partition(b"\n")
            (window, options, rule), saved = json.loads(head), _saved_maps.read_words(np.frombuffer(words, "<i4"))
            rule, is_linear = rule and CudnnRule(*rule), not saved.kernel_size
            return cls(saved.channel_map, Window(*window), saved.groups or None, options, rule, is_linear)
        except (ValueError, TypeError, IndexError, zlib.error) as problem:
            raise ValueError(f"a traced block-sparse convolution is damaged; trace it again: {problem}") from problem
