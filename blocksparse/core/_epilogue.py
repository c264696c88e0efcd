"""What a pass does to its sums: `activation(batch_norm(scale * sum + bias) + residual)`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_SLOPE = 0.2  # that of Keras's and TensorFlow's `leaky_relu`
ACTIVATION_NAMES = ("linear", "relu", "relu6", "leaky_relu", "silu", "hard_silu", "gelu")  # as in bs_activation


@dataclass(frozen=True, eq=False)
class Epilogue:
    """On any framework's tensors. `vectors` holds any of scale, bias, gamma, beta, mean and variance."""

    vectors: Mapping[str, Any] = field(default_factory=dict)
    residual: Any = None
    activation: str = "linear"
    negative_slope: float = DEFAULT_SLOPE
    epsilon: float = 0.0

    @property
    def residuals(self) -> list[Any]:
        return [] if self.residual is None else [self.residual]
