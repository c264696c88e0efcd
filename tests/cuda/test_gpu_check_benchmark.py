"""The GPU benchmark's logic, on the shim."""

import json
import re
from dataclasses import astuple

import numpy as np
import pytest

from benchmarks import answer
from benchmarks.gpu import results, work
from benchmarks.layers import SUITES, Layer, main_layers
from benchmarks.problem import Problem
from blocksparse import core
from blocksparse.lut import ChannelMap

# Each kind of layer in the main suite, tiny.
LAYERS = [
    Layer("grouped-s2", ChannelMap.grouped(16, 16, 2), (3, 3), (6, 4), stride=2),
    Layer("scattered", ChannelMap([([0, 3, 5], range(9)), ([1, 3, 6], range(9, 18))], 8), (1, 1), (3, 3)),
    Layer("dilated", ChannelMap.random(16, 16, 4, 0.5), (3,), (9,), dilation=2),
    # At a depth of 2, PyTorch 2.13 gets the bfloat16 filter gradient wrong on the CPU.
    Layer("overlapping", ChannelMap.banded(8, 8, 4, 2), (3, 3, 3), (3, 3, 4)),
    Layer("transposed", ChannelMap.random(16, 8, 4, 0.5), (4, 4), (3, 2), stride=2, transposed=True),
]


@pytest.fixture
def benchmark_run(shim, monkeypatch, tmp_path):
    """Runs the command on the tiny layers, and returns its status and its JSON."""
    pytest.importorskip("torch")
    from benchmarks.gpu.__main__ import main

    monkeypatch.setitem(SUITES, "main", lambda: LAYERS)

    def run(*arguments):
        path = tmp_path / "benchmark.json"
        status = main(["--device=tests.cuda.host_device", "--batch=3", f"--json={path}", *arguments])
        return status, json.loads(path.read_text())

    return run


def test_every_contender_is_checked_and_timed(benchmark_run, capsys):
    from tests.cuda.host_device import SECONDS_PER_REPLAY

    status, document = benchmark_run()
    assert (status, document["faults"], document["skipped"]) == (0, [], [])
    assert len(document["results"]) == 2 * 2 * len(LAYERS)
    for result in document["results"]:
        for entry in (result["ours"], *result["peers"].values()):
            assert entry["seconds"] == pytest.approx(SECONDS_PER_REPLAY / 2)  # there are two sets of images
            assert 0 < entry["relative_error"] < answer.TOLERANCES[result["dtype"]]
    forward, step = document["results"][:2]
    assert set(step["peers"]) == {"dense", "grouped", "gathered", "split"}
    moved, flops = 2 * (3 * 24 * 16 + 3 * 6 * 16 + 128 * 9), 2 * 3 * 6 * 128 * 9
    assert [forward["bandwidth_share"], step["bandwidth_share"] / 3] == pytest.approx([2 * moved / (2 * 4096)] * 2)
    assert [forward["matrix_share"], step["matrix_share"] / 3] == pytest.approx([2 * flops / (2 * 16**3)] * 2)
    assert "bfloat16 step: geometric mean of the ratios 1.00, lowest 1.00 (" in capsys.readouterr().out


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.name)
def test_the_answer_on_the_device_is_numpys(benchmark_run, layer):
    from benchmarks.gpu.case import Case
    from tests.cuda.host_device import Device

    case, problem = Case(Device(), layer, 2, "float16"), Problem(layer, 2)
    vars(problem).update({name: image.double().numpy() for name, image in case.sets[-1]._asdict().items()})
    for got, wanted in zip(case.answer.values(), answer.solve(problem), strict=True):
        np.testing.assert_allclose(got.numpy(), wanted, atol=1e-12)


def test_every_forced_kernel_is_tried_or_listed(benchmark_run, shim):
    arguments = ("--every-kernel", "--layers", "dilated", "--dtypes", "float16")
    status, document = benchmark_run(*arguments)
    timed = [[name for name, own in trial["kernels"].items() if own["seconds"]] for trial in document["forced_kernels"]]
    assert (status, timed) == (0, [[name for name in core.cuda_kernels() if name != "depthwise"]] * 3)
    shim.set(architecture=75)
    status, document = benchmark_run(*arguments)
    assert status == 0 and len(document["skipped"]) == len(core.cuda_kernels()) - 1
    assert all(re.search("needs sm_80|must feed itself", line) for line in document["skipped"])


def test_a_kernel_that_writes_nothing_fails_the_run_and_the_rest_goes_on(benchmark_run, monkeypatch):
    call = core.BoundPass.__call__
    monkeypatch.setattr(core.BoundPass, "__call__", lambda self: self._call.pass_ == 2 or call(self))
    status, document = benchmark_run("--layers", "dilated", "scattered", "--dtypes", "float16")
    assert status == 1
    assert [own["layer"] for own in document["faults"]] == ["dilated float16 step", "scattered float16 step"]
    for own in document["faults"]:
        assert re.fullmatch(
            r"WrongResultError: dkernel has (\d+) of \1 wrong, first at \[0.*: nan for .*", own["fault"]
        )
        assert own["candidate"].startswith("fprop on ")
    assert [result["ratio"] for result in document["results"]] == [1, None, 1, None]


def test_a_wrong_peer_is_left_out_and_listed(benchmark_run, monkeypatch):
    import torch

    convolve = torch.conv2d
    monkeypatch.setattr(
        torch, "conv2d", lambda *tensors, groups, **rest: groups * convolve(*tensors, groups=groups, **rest)
    )
    status, document = benchmark_run("--layers", "grouped-s2", "--dtypes", "float16")
    assert status == 0 and "y has" in document["skipped"][0] and "peer grouped" in document["skipped"][0]
    assert [own["is_complete"] for own in document["summaries"]] == [False, False]


def test_what_the_time_does_not_allow_is_listed(benchmark_run, monkeypatch):
    from benchmarks.gpu import __main__ as command
    from benchmarks.gpu import contest

    now = iter([0, 0])
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: next(now, 100))})
    for module in (command, contest):
        monkeypatch.setattr(module, "time", clock)
    _, document = benchmark_run("--seconds=10", "--layers", "grouped-s2", "dilated", "--dtypes", "float16")
    assert [name for name, own in document["results"][0]["peers"].items() if own["seconds"]] == ["dense", "grouped"]
    (line,) = document["skipped"]
    assert line.startswith("out of time: dilated float16; grouped-s2 float16 forward, peer gathered")


def test_the_summary_gives_the_geometric_mean_and_the_worst_layer():
    def outcome(name, peer, share):
        peers = {"slow": results.Entry(99.0), "fast": results.Entry(peer)}
        return results.Outcome(name, "float16", "step", results.Entry(1.0), peers, [], name == "narrow", share)

    def figures(*outcomes, layers=2):
        (summary,) = results.summaries(outcomes, layers)
        return astuple(summary)[2:]

    narrow, wide = outcome("narrow", 8.0, 0.75), outcome("wide", 0.5, 0.1)
    assert figures(narrow, wide) == (pytest.approx(2), 0.5, "wide", 0.75, True)
    assert figures(wide, layers=1) == (pytest.approx(0.5), 0.5, "wide", None, True)
    assert figures(narrow) == (pytest.approx(8), 8, "narrow", 0.75, False)


def test_the_least_bytes_leave_out_inputs_that_are_never_read():
    counts = [work.least_bytes(LAYERS[1], 1, result) // 2 - 54 for result in ("y", "dx", "dkernel")]
    assert counts == [9 * (5 + 18), 9 * (8 + 18), 9 * (5 + 18)]


def test_the_plans_are_those_of_the_layers():
    for layer in main_layers():
        name = work.core_call(layer, "y")[0]
        source, _, result = core.CorePlan(work.plan_of(layer)).shapes(name, 1)
        assert source == (1, *layer.image_size, layer.channel_map.in_channels)
        assert result == (1, *layer.output_size, layer.channel_map.out_channels)
