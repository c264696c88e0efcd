"""The docs name real arguments, pages and files, and their C example runs."""

import inspect
import re
import subprocess
from pathlib import Path

import pytest

import blocksparse
from blocksparse import ChannelMap, ConvEdgeBias, layers, norms

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "reference"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "tests/shim/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.mark.parametrize(
    ("page", "heading", "owners"),
    [
        ("channel-maps.md", "# ", [ChannelMap]),
        ("keras-layers.md", "# ", [layers, layers.BlocksparseConv]),
        ("training.md", "## `recover`", [blocksparse]),
        ("op-objects.md", "## Convolutions", [blocksparse, blocksparse.BlocksparseConv]),
        ("op-objects.md", "## Edge bias", [blocksparse, {"op": ConvEdgeBias.__call__}]),
        ("op-objects.md", "## Per-channel functions", [blocksparse, norms]),
        ("op-objects.md", "## NumPy references", [blocksparse.BlocksparseConv, ConvEdgeBias, norms]),
    ],
)
def test_signatures(page, heading, owners):
    section = heading + (REFERENCE / page).read_text().partition(heading)[2]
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


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors_of(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each relative link."""
    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / path if path else page).resolve(), anchor) for path, anchor in links]


@each_page
def test_links_resolve(page):
    for file, anchor in links_of(page):
        assert file.exists()
        assert not anchor or anchor in anchors_of(file), file


def test_the_readme_lists_every_page():
    listed = {file for file, _ in links_of(ROOT / "README.md")}
    assert not {page.resolve() for page in ROOT.glob("docs/**/*.md")} - listed


@each_page
def test_source_paths_exist(page):
    folders = "benchmarks|blocksparse|docs|examples|lut|src|tests|tools"
    paths = re.findall(rf"`((?:{folders})/[\w./*-]*)`", prose_of(page))
    assert not [path for path in paths if not any(ROOT.glob(path.rstrip("/")))]


def test_the_c_example_prints_what_its_page_says(tmp_path, monkeypatch):
    text = (REFERENCE / "c-api.md").read_text()
    code = dict(re.findall(r"```(\w+)\n(.*?)```", text, re.S))
    monkeypatch.chdir(tmp_path)
    for folder in "src", "blocksparse":
        Path(folder).symlink_to(ROOT.resolve() / folder)
    exec(code["python"], {})
    Path("example.c").write_text(code["c"])
    printed = subprocess.check_output(["sh", "-ec", code["sh"]], text=True, timeout=60)
    assert f"print `{printed.strip()}`" in text
