"""Everything that needs a GPU, in one command. docs/guides/gpu.md describes it."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STAGED = ROOT / "build" / "staged"
STAGED_CUDNN_HEADERS = STAGED / "cudnn"
STAGED_RESNET50 = STAGED / "resnet50.npz"


def staged_packages(python_version: str) -> Path:
    """Installed packages, so that the machine with the GPU needs no pip."""
    return STAGED / f"python{python_version}"
