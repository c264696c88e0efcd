"""A pruned ResNet-50, whole on the tuned CUDA kernels. docs/reference/benchmarks.md has the method."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3] / "examples"))
