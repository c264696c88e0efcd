"""The benchmark's layers, answers and peers. Nothing here is timed, and nothing needs PyTorch."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from benchmarks import answer, contest, report
from benchmarks.__main__ import parse
from benchmarks.arrangements import arrange, as_runs
from benchmarks.layers import SUITES, Layer, main_layers
from benchmarks.problem import Problem
from benchmarks.worker import Worker, WorkerError
from blocksparse.lut import ChannelMap, Window

LAYERS = [layer for suite in SUITES.values() for layer in suite()]
MAIN = {layer.name: layer for layer in main_layers()}
OVERLAPPING = ChannelMap([([0, 1, 2], [0, 1]), ([2, 4], [1, 2]), ([2, 3], [1, 3])], in_channels=6)
SMALL = [
    Layer("strided", OVERLAPPING, (3, 3), (6, 5), stride=2),
    Layer("dilated", ChannelMap.shuffled(6, 4, 2), (3,), (9,), dilation=2),
    Layer("depthwise", ChannelMap.depthwise(3, multiplier=2), (3, 3), (4, 5)),
    Layer("volume", ChannelMap.grouped(4, 130, 2), (3, 1, 3), (3, 2, 4)),
    Layer("transposed", OVERLAPPING, (4, 3), (3, 4), stride=2, transposed=True),
]


def each(layers):
    return pytest.mark.parametrize("layer", layers, ids=lambda layer: layer.name)


@pytest.mark.parametrize(
    ("name", "blocks", "block"),
    [
        ("group4", 32, (4, 4)),
        ("group8", 8, (8, 8)),
        ("group16", 32, (16, 16)),
        ("group48-s2", 9, (48, 48)),
        ("group112", 11, (112, 112)),
        ("shuffle", 3, (160, 40)),
        ("learned", 4, (128, 32)),
        ("pruned8", 64, (8, 8)),
        ("pruned16", 64, (16, 16)),
        ("pruned32", 26, (32, 32)),
        ("pruned1x16", 3277, (1, 16)),
        ("wide1d", 205, (32, 32)),
        ("band3d", 11, (16, 16)),
        ("upsample", 32, (16, 16)),
    ],
)
def test_main_layers_have_their_blocks(name, blocks, block):
    assert [(len(inputs), len(outputs)) for inputs, outputs in MAIN[name].channel_map.blocks] == [block] * blocks


def test_flops_count_blocks_at_the_smaller_image():
    assert MAIN["group48-s2"].flops == 2 * 9 * 48 * 48 * 9 * 14 * 14
    assert MAIN["upsample"].flops == 2 * 32 * 16 * 16 * 16 * 16 * 16


@each(LAYERS)
def test_padding_agrees_with_the_planner(layer):
    window = Window(layer.filter_size, layer.stride, layer.dilation, "same")
    large, small = (layer.image_size, layer.output_size)[:: -1 if layer.transposed else 1]
    assert (window.padding_on(large), window.on(large).output_size) == (layer.padding, small)


@each(LAYERS + SMALL)
def test_every_arrangement_computes_the_map(layer):
    generator = np.random.default_rng(0)
    kernel = generator.integers(1, 9, layer.links.shape) * (layer.links > 0)
    x = generator.integers(-9, 9, len(kernel))
    for arrangement in arrange(Problem(layer)).values():
        runs = [as_runs(selection, len(x)) for selection in arrangement.selections]
        gathered = np.concatenate([x.reshape(-1, run[0])[run[1]].ravel() if run else x for run in runs])
        kernels = [part.cut(kernel) for part in arrangement.parts]
        groups = [
            group for part, own in zip(arrangement.parts, kernels, strict=True) for group in np.hsplit(own, part.groups)
        ]
        inputs = np.split(gathered, np.cumsum([len(group) for group in groups])[:-1])
        y = np.concatenate([own @ group for own, group in zip(inputs, groups, strict=True)])
        np.testing.assert_array_equal(y, x @ kernel)
        np.testing.assert_array_equal(arrangement.paste(kernels, len(x)), kernel)


@pytest.mark.parametrize(
    ("name", "shape", "run"),
    [("group4", (32, 4), None), ("shuffle", (3, 160), 1), ("learned", (4, 128), 1), ("band3d", (12, 24), 8)],
)
def test_grouped_peer_does_no_needless_work(name, shape, run):
    grouped = arrange(Problem(MAIN[name]))["grouped"]
    runs = as_runs(grouped.selections[0], MAIN[name].channel_map.in_channels)
    assert (grouped.parts[0].inputs.shape, runs and runs[0]) == (shape, run)


def test_a_full_block_has_only_the_dense_peer():
    assert list(arrange(Problem(SUITES["dense"]()[0]))) == ["dense"]


@each(SMALL)
def test_answer_matches_keras(layer):
    from benchmarks import keras_peers

    problem = Problem(layer, batch=2, channels_first=True)
    for name in ["dense+transpose", "split+transpose"] + ["grouped"] * (not layer.transposed):
        step = keras_peers.build(problem, name)["step"]
        assert answer.check(step.read(step.run()), answer.solve(problem), "float32") < 1e-5


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("fault", [0.01, np.nan])
def test_one_wrong_element_is_caught(spoiled, fault):
    expected = answer.solve(Problem(SMALL[0]))
    results = [array.copy() for array in expected]
    results[spoiled].flat[-1] += fault
    with pytest.raises(answer.WrongResultError, match=("output", "input gradient", "filter gradient")[spoiled]):
        answer.check(results, expected, "float32")


class FakeWorker:
    """Claims the given seconds for a forward pass and three times that for a step. At 0 it is wrong as well."""

    def __init__(self, framework, **seconds):
        self.framework, self.seconds = framework, seconds

    def load(self, problem):
        self.expected = answer.solve(problem)

    def ask(self, method, name, pass_name, *_, limit):
        count = 3 if pass_name == "step" else 1
        if method == "sample":
            return [count * self.seconds[name]]
        return [array * bool(self.seconds[name]) for array in self.expected[:count]]


def test_the_best_correct_peer_sets_the_ratio():
    workers = [FakeWorker("ours", layer=1), FakeWorker("torch", dense=0, grouped=100, gathered=2.5, split=2)]
    forward, step = contest.hold(Problem(SMALL[0]), workers, ["forward", "step"], rounds=4)
    assert (step.best_peer.name, step.ratio) == ("torch split", 2)
    calls = [{peer.arrangement: len(peer.samples) for peer in outcome.peers} for outcome in (forward, step)]
    assert calls == [
        {"dense": 0, "grouped": 1, "gathered": 4, "split": 4},
        {"dense": 0, "grouped": 0, "gathered": 4, "split": 4},
    ]
    (failure,) = report.failures([forward, step])
    assert "torch dense failed: the output is off" in failure
    document = json.loads(json.dumps(report.document({}, [forward, step], []), allow_nan=False))
    assert document["geometric_means"]["step"]["ratio"] == pytest.approx(2)


def test_the_xla_option_sets_our_compiled_layer_against_the_plain_one():
    assert parse(["--xla"])[0].only_ours
    (outcome,) = contest.hold(Problem(SMALL[0]), [FakeWorker("ours", layer=2, xla=3)], ["forward"], 2, xla=True)
    assert (outcome.best_peer.name, outcome.ratio) == ("ours xla", 1.5)


def test_a_wrong_result_of_ours_is_never_timed():
    with pytest.raises(answer.WrongResultError):
        contest.hold(Problem(SMALL[0]), [FakeWorker("ours", layer=0)], ["forward"], rounds=1)


def test_a_worker_that_cannot_start_says_why():
    with (
        closing(Worker("nothing", 1, {})) as worker,
        pytest.raises(WorkerError, match="No module named"),
    ):
        worker.ask("versions")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--layers group4,group5", "no layer 'group5'"),
        ("--batch 0", "from 1 up"),
        ("--threads 100000", "CPUs available"),
        ("--json no/such/folder.json", "cannot write"),
        ("--chart chart.txt", "must end in"),
    ],
)
def test_bad_options_are_refused_before_timing(arguments, message, capsys):
    with pytest.raises(SystemExit):
        parse(arguments.split())
    assert message in capsys.readouterr().err


def test_layers_and_torch_peers_need_no_tensorflow():
    script = (
        "import sys, types; sys.modules.update(tensorflow=None, keras=None, torch=types.ModuleType('torch'));"
        "import benchmarks.answer, benchmarks.torch_peers, benchmarks.layers as layers; layers.main_layers()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
