import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from blocksparse import ChannelMap
from blocksparse.core._c_api import LINE_BYTES, core
from blocksparse.torch import BlocksparseConv, BlocksparseConvTranspose, densify, sparsify

from .ends import DEVICE, OVERLAPPING

KINDS = [BlocksparseConv, BlocksparseConvTranspose]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def images(*shape, **options):
    return torch.randn(shape or (2, 7, 6, 5), device=DEVICE, **options)


def made(kind=BlocksparseConv, channel_map=OVERLAPPING, **options):
    return kind(channel_map, 3, stride=2, padding=1, device=DEVICE, **options)


@pytest.mark.parametrize(
    "stock",
    [
        lambda: nn.Conv1d(32, 32, 4, padding="same", dilation=3, groups=4, padding_mode="circular"),
        lambda: nn.Conv2d(32, 64, (3, 2), (2, 1), (2, 1), groups=4, padding_mode="reflect"),
        lambda: nn.Conv3d(32, 32, 3, padding=1, groups=8, bias=False),
        lambda: nn.ConvTranspose1d(32, 64, 3, 2, 1, output_padding=2, dilation=3, groups=4),
        lambda: nn.ConvTranspose2d(32, 64, 3, 2, 1, output_padding=(1, 0), groups=4),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_stock_module_there_and_back(stock, channels_last):
    stock = stock().to(DEVICE, torch.float64)
    sparse = sparsify(stock, verbose=False)
    assert isinstance(sparse, tuple(KINDS))
    x = images(2, 32, *[7] * len(stock.kernel_size), dtype=torch.float64)
    x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x).requires_grad_()
    results = []
    for module in sparse, stock:
        y = module(x)
        results.append([y, *(own.flatten() for own in torch.autograd.grad(y.sin().sum(), [x, *module.parameters()]))])
    assert_close(*results)
    assert results[0][0].stride() == results[1][0].stride() or DEVICE == "cuda"
    assert_close(densify(sparse).state_dict(), stock.state_dict())
    assert_close(sparse(x[0]), stock(x[0]))


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_the_format_is_kept_where_padding_moves_the_channels_first_as_on_a_gpu(mode, monkeypatch):
    pad = nn.functional.pad
    monkeypatch.setattr(nn.functional, "pad", lambda *arguments, **options: pad(*arguments, **options).contiguous())
    module, x = made(padding_mode=mode), images().to(memory_format=torch.channels_last)
    assert module(x).is_contiguous(memory_format=torch.channels_last)
    assert_close(module(x), densify(module)(x))


def test_pruning_keeps_the_strongest_blocks_and_spares_the_original():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 1)).to(DEVICE)
    kept = torch.eye(4, device=DEVICE).roll(1, 0).kron(torch.ones(16, 16, device=DEVICE))[..., None, None]
    model[0].weight.data *= 1 + 9 * kept
    sparse = sparsify(model, 0.25, exclude="2", regroup=False, verbose=False)
    assert [isinstance(own, BlocksparseConv) for own in (model[0], sparse[0], sparse[2])] == [False, True, False]
    assert_close(sparse[0].dense_weight(), model[0].weight * kept)
    with pytest.raises(ValueError, match="exclude must hold modules of the model or their names, got '3'"):
        sparsify(model, exclude="3")


@pytest.mark.parametrize("kind", KINDS)
def test_derivatives_of_any_order_and_mode(kind):
    module = made(kind, dtype=torch.float64)
    arguments = images(1, 7, 3, 2, dtype=torch.float64, requires_grad=True), module.weight, module.bias

    def function(x, weight, bias):
        return torch.func.functional_call(module, {"weight": weight, "bias": bias}, x)

    assert torch.autograd.gradcheck(function, arguments, check_forward_ad=True, fast_mode=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, arguments, nondet_tol=1e-12)


def test_gradients_for_each_sample():
    module, x = made(), images()
    gradient = torch.func.grad(lambda weight, x: torch.func.functional_call(module, {"weight": weight}, x).sin().sum())
    wanted = [torch.autograd.grad(module(one).sin().sum(), module.weight)[0] for one in x]
    assert_close(torch.vmap(gradient, (None, 0))(module.weight.detach(), x), torch.stack(wanted))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_opcheck(layout):
    module, ops = made(), torch.ops.blocksparse
    x, y = (images(*shape).to(memory_format=layout).requires_grad_() for shape in [(2, 7, 6, 5), (2, 8, 3, 3)])
    for arguments in (
        (x, module.weight, module.bias, [], "fprop"),
        (y, module.weight, None, [6, 5], "bprop"),
        (x, y, None, [], "updat"),
    ):
        torch.library.opcheck(ops.convolve, (*arguments, module._description))
    vectors = [None, module.bias.detach(), *[None] * 4]
    torch.library.opcheck(
        ops.infer, (x.detach(), module.weight.detach(), y.detach(), vectors, [], 1, 0.0, 0.0, module._description)
    )


def test_compiles_to_one_graph_for_any_size():
    model = nn.Sequential(made(), nn.Tanh(), made(BlocksparseConvTranspose, OVERLAPPING.transposed()))
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled, dense = torch.compile(model, fullgraph=True, dynamic=True, backend=backend), densify(model)
    for x in images(requires_grad=True), images(3, 7, 9, 12, requires_grad=True):
        assert_close(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in (compiled(x), dense(x))))
    with torch.no_grad():
        assert_close(compiled(x), dense(x))


@pytest.mark.parametrize("training", [False, True])
def test_autocast(training):
    module, x = made(), images()
    with torch.autocast(DEVICE, torch.bfloat16), torch.set_grad_enabled(training):
        y = module(x)
    assert y.dtype == torch.bfloat16
    assert_close(y.float(), densify(module)(x), atol=0.03, rtol=0)
    assert not training or torch.autograd.grad(y.sum(), module.weight)[0].dtype == torch.float32


@torch.no_grad()
def test_tracers_see_the_op_in_inference():
    module, x = made().requires_grad_(False), images()
    for traced in make_fx(module)(images()), make_fx(module, pre_dispatch=True)(images()):
        assert_close(traced(x), densify(module)(x))


def test_meta_tensors():
    module = made().to("meta")
    assert module(images().to("meta")).shape == (2, 8, 3, 3)
    with pytest.raises(ValueError, match=f"filter must be on {DEVICE}"):
        module(images())


def test_inference_never_serves_stale_weights():
    module, x = made(), images()
    for change in lambda: None, lambda: module.weight.data.mul_(2), lambda: module.bias.data.add_(1):
        change()
        with torch.inference_mode():
            y = module(x)
        assert_close(y, densify(module)(x))


@torch.no_grad()
def test_one_changed_weight_among_many_is_noticed():
    module, x = made(channel_map=ChannelMap.grouped(128, 128, 1)), images(1, 128, 4, 4)
    for index in (0, 16383, 16384, 100_000, -1):
        module(x)
        module.weight.data.view(-1)[index] += 1
        assert_close(module(x), densify(module)(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@torch.no_grad()
def test_each_weight_of_a_block_is_watched(layout, dtype):
    module = made(channel_map=ChannelMap.random(37, 5, (3, 1), 0.2)).to(dtype, memory_format=layout)
    x, weight = images(1, 37, 3, 3, dtype=dtype).abs() + 1, module.weight.data
    for index in weight.nonzero().tolist():
        before = module(x)
        weight[*index] += 8
        assert not torch.equal(module(x), before)
        weight[*index] = 0


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU packs at each call")
@torch.no_grad()
def test_weights_are_packed_once_and_only_the_blocks_are_read():
    module, x = made(channel_map=ChannelMap.random(256, 256, 16, 0.25)), images(1, 256, 4, 4)
    weight, wanted, unprepared = module.weight.data, module(x), core().bs_unprepared_calls()
    weight[weight == 0] = torch.nan
    assert torch.equal(module(x), wanted) and core().bs_unprepared_calls() == unprepared
    assert len(module._runner.weight_layout.lines_of(weight).numbers) * LINE_BYTES == weight.nbytes // 4
    weight[*module.weight.nonzero()[-1]] += 1
    assert_close(module(x), densify(module)(x))


def test_copies_and_saved_states_hold_the_map():
    module, x, file = made(), images(), io.BytesIO()
    torch.save(module.state_dict(), file)
    state, other = (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        made(channel_map=ChannelMap.grouped(7, 8, 1)),
    )
    other.load_state_dict(state)
    for twin in other, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert twin.channel_map == OVERLAPPING
        assert_close(twin(x), module(x))
    with pytest.raises(ValueError, match="was saved for"):
        made(channel_map=ChannelMap.depthwise(7)).load_state_dict(state)
    with pytest.raises(ValueError, match="damaged"):
        other.load_state_dict(state | {"_extra_state": state["_extra_state"][:-1]})


@pytest.mark.parametrize("threads", [1, 3])
def test_any_number_of_threads(threads, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    module, x = made(channel_map=ChannelMap.grouped(64, 64, 4)), images(4, 64, 40, 40)
    assert_close(module(x), densify(module)(x))


@pytest.mark.real_gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a real GPU")
def test_a_cuda_graph_on_its_own_stream():
    module, x, graph = made().requires_grad_(False), images(), torch.cuda.CUDAGraph()
    module(x)
    with torch.cuda.graph(graph):
        y = module(x)
    x.normal_()
    module.weight.normal_()
    graph.replay()
    assert_close(y, densify(module)(x))


@pytest.mark.real_gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a real GPU")
@pytest.mark.filterwarnings("error:blocksparse")
def test_a_graph_survives_the_collector_and_other_image_sizes(monkeypatch):
    monkeypatch.setenv("BLOCKSPARSE_CUDA_TUNING", "1")
    module, other = (made(channel_map=ChannelMap.grouped(32, 32, n), dtype=torch.float16) for n in (2, 4))
    x, graph = images(2, 32, 9, 9, dtype=torch.float16).to(memory_format=torch.channels_last), torch.cuda.CUDAGraph()
    with torch.no_grad():
        module(x), other(x)
        with torch.cuda.graph(graph):
            del other
            gc.collect()
            y = module(x)
        monkeypatch.setenv("BLOCKSPARSE_CUDA_TUNING", "0")
        for size in range(10, 30):
            module(images(1, 32, size, 3, dtype=torch.float16))
        x.normal_()
        graph.replay()
        assert_close(y, densify(module)(x), atol=5e-3, rtol=0)


@pytest.mark.real_gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a real GPU")
def test_a_first_call_can_be_captured():
    module, x = made(channel_map=ChannelMap.grouped(24, 24, 3), dtype=torch.float16), images(2, 24, 9, 9).half()
    with torch.no_grad(), pytest.warns(RuntimeWarning, match="plain kernel"):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = module(x)
        graph.replay()
        assert_close(y, densify(module)(x), atol=5e-3, rtol=0)
