"""The real cuDNN builds our graphs for a described H100. Nothing is executed. Run by `make test-cudnn`."""

from pathlib import Path

import pytest

from blocksparse.core import H100, CorePlan, cudnn_version, last_cudnn_report
from blocksparse.core._c_api import CudaDescription, core
from blocksparse.core._cudnn import context_with
from blocksparse.lut import ChannelMap
from tests.cases import DTYPES, PASSES, make_plan
from tests.cuda.test_cudnn_values import LAYERS

pytestmark = [pytest.mark.real_cudnn, pytest.mark.parametrize("pass_name", PASSES)]
each_layout = pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])

PROPERTIES = (Path(__file__).parent / "h100.json").read_bytes()
LIMIT = 512 * 2**20
DENSE, GROUPED = ChannelMap.grouped(384, 384, 1), ChannelMap.grouped(1024, 512, 2)
MIXED = ChannelMap([(range(0, 1024, 2), range(256)), (range(384), range(128, 512)), (range(8), range(500, 520))])
SIZES = {1: (200,), 2: (28, 28), 3: (8, 14, 14)}


def explain(plan, pass_name, dtype="float16", channels_last=True, batch=16, limit=LIMIT, **options):
    """Nothing is timed, so "autotune" shows the first of its candidates."""
    assert cudnn_version() >= 90800
    core_plan = CorePlan(plan)
    call = core_plan._describe(pass_name, dtype, channels_last, batch)
    defaults = {"allow_tf32": False, "cudnn_prefer": "fastest", "deterministic": False}
    call.cuda = context_with(workspace_byte_limit=limit, **defaults | options)
    core().bs_cudnn_explain(core_plan.handle, call, CudaDescription(*H100), PROPERTIES)
    report = last_cudnn_report()
    assert report.workspace_bytes <= report.scratch_bytes <= limit
    return report


def planned(plan, *arguments, **options):
    report = explain(plan, *arguments, **options)
    assert report.calls == len(plan.routing.calls) > 0, report.text
    return report


@each_layout
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rank", SIZES)
@pytest.mark.parametrize("channel_map", [DENSE, GROUPED], ids=["dense", "grouped"])
def test_every_rank_dtype_and_layout(pass_name, channel_map, rank, dtype, channels_last):
    report = planned(make_plan(channel_map, (3,) * rank, SIZES[rank]), pass_name, dtype, channels_last)
    assert "not deterministic" not in report.text
    assert dtype != "float32" or "tensor cores" not in report.text


@each_layout
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rank", SIZES)
def test_strided_same_padding_which_is_uneven(pass_name, rank, dtype, channels_last):
    planned(make_plan(GROUPED, (3,) * rank, SIZES[rank], strides=2), pass_name, dtype, channels_last)


@each_layout
@pytest.mark.parametrize(
    "plan",
    [
        pytest.param(make_plan(MIXED, (3, 3), (28, 28)), id="mixed"),
        pytest.param(make_plan(DENSE, (3, 3), (28, 28), dilations=2), id="dilated"),
        pytest.param(make_plan(DENSE, (2, 4), (28, 28)), id="even filter"),
        pytest.param(make_plan(DENSE, 4, 200, "causal"), id="causal"),
        pytest.param(make_plan(DENSE, (1, 1), (28, 28), strides=2), id="stride beyond the filter"),
        pytest.param(make_plan(ChannelMap.grouped(900, 131, 1), (7, 7), (14, 14)), id="7x7 on 900 inputs"),
        pytest.param(make_plan(ChannelMap.grouped(70_000, 128, 1), 1, 16), id="70,000 inputs"),
    ],
)
def test_other_layers(pass_name, plan, channels_last):
    planned(plan, pass_name, channels_last=channels_last)


@each_layout
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_small_layers_that_the_gpu_check_expects_on_cudnn(pass_name, dtype, channels_last):
    for plan in LAYERS.values():
        planned(plan, pass_name, dtype, channels_last, batch=2)


def test_tf32_gets_the_tensor_cores(pass_name):
    assert "tensor cores" in planned(make_plan(DENSE, (3, 3), (28, 28)), pass_name, "float32", allow_tf32=True).text


@pytest.mark.parametrize("batch", [256, 257])
def test_2_to_the_31_elements(pass_name, batch):
    planned(make_plan(ChannelMap.grouped(512, 512, 1), (3, 3), (128, 128)), pass_name, batch=batch)


@each_layout
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_preferences(pass_name, dtype, channels_last):
    plan = make_plan(DENSE, (3, 3), (28, 28))
    fastest, least = (
        planned(plan, pass_name, dtype, channels_last, cudnn_prefer=name) for name in ("fastest", "limited_workspace")
    )
    assert least.workspace_bytes <= fastest.workspace_bytes
    assert planned(plan, pass_name, dtype, channels_last, cudnn_prefer="autotune", deterministic=True) == fastest
    none = explain(plan, pass_name, dtype, channels_last, cudnn_prefer="no_workspace")
    assert (none.workspace_bytes, none.calls) == (0, int(least.workspace_bytes == 0))


def test_the_limit_holds_to_the_byte(pass_name):
    plan = make_plan(DENSE, (3, 3), (28, 28))
    report = planned(plan, pass_name, channels_last=False)  # cuDNN transposes in its workspace
    assert report.workspace_bytes > 0
    while report.calls:
        need = report.scratch_bytes
        assert explain(plan, pass_name, channels_last=False, limit=need) == report
        report = explain(plan, pass_name, channels_last=False, limit=need - 1)
