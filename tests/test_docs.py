"""The docs call each argument by its real name."""

import inspect
import re
from pathlib import Path

import pytest

import blocksparse
from blocksparse import ChannelMap, ConvEdgeBias, layers, norms

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(
    ("page", "heading", "owners"),
    [
        ("channel-maps.md", "# ", [ChannelMap]),
        ("api.md", "## Keras layers", [layers, layers.BlocksparseConv]),
        ("api.md", "## Op objects", [blocksparse, blocksparse.BlocksparseConv]),
        ("api.md", "## Edge bias", [blocksparse, {"op": ConvEdgeBias.__call__}]),
        ("api.md", "## Per-channel functions", [blocksparse, norms]),
        ("api.md", "## NumPy references", [blocksparse.BlocksparseConv, ConvEdgeBias, norms]),
    ],
)
def test_signatures(page, heading, owners):
    section = heading + (DOCS / page).read_text().partition(heading)[2]
    section = re.sub(r"```python.*?```", "", section if heading == "# " else section.partition("\n## ")[0], flags=re.S)
    checked = 0
    for name, arguments in re.findall(r"(?:^|[`.])(\w+)\(((?:[^()]|\([^()]*\))*)\)", section, re.M):
        found = (owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None) for owner in owners)
        if function := next(filter(None, found), None):
            real = [own for own in inspect.signature(function).parameters if own != "self"]
            written = re.findall(r"(?:^|,\s+)([A-Za-z_]\w*)", arguments)
            assert written == [own for own in real if own in written], name
            checked += 1
    assert checked
