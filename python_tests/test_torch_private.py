"""Each private name of torch still does what fastmine needs of it."""

import ctypes
from pathlib import Path

import pytest
import torch
from torch import nn

from fastmine import torch_private
from python_tests.ranks import leave_group


def test_torchs_thread_pool_is_found_through_its_extension():
    assert ctypes.CDLL(torch_private.extension_path()).torch_parallel_for


def test_the_current_streams_handle_is_found():
    if torch.cuda.is_available():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            assert torch_private.current_stream_handle(stream.device_index) == stream.cuda_stream
    else:  # a build without CUDA only declares it
        declared = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text("utf-8")
        assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in declared


def test_saved_tensors_are_spent_only_in_a_last_and_single_backward_pass():
    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(torch_private.saved_tensors_are_spent(grad)))
    torch.autograd.grad(2 * x, x, x)
    torch.autograd.grad(2 * x, x, x, retain_graph=True)
    torch.autograd.grad(2 * x, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True, False, False]


def test_func_transform_is_noticed_and_can_be_left():
    seen = []

    def function(x):
        with torch_private.outside_func_transforms():
            plain = torch.ones(2).numpy()  # a transform's tensor has no memory to share
        seen.append((torch_private.func_transform_is_running(), plain.sum()))
        return x.sum()

    torch.func.grad(function)(torch.ones(2))
    function(torch.ones(2))
    assert seen == [(True, 2), (False, 2)]


def test_compiler_is_noticed_in_code_that_it_calls():
    seen = []

    def backend(graph, _):
        seen.append(torch_private.compiler_is_at_work())
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    assert seen == [True] and not torch_private.compiler_is_at_work()


def test_registered_tuple_is_looked_into():
    class Pair(tuple):
        pass

    torch_private.register_as_tuple(Pair)
    assert torch.vmap(lambda pair: pair[0] + pair[1])(Pair(torch.eye(2))).tolist() == [1, 1]


def test_forward_hooks_are_seen():
    for register in (nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook):
        module = nn.ReLU()
        assert not torch_private.has_forward_hooks(module)
        register(module, print)
        assert torch_private.has_forward_hooks(module)


def test_state_is_edited_before_a_parent_loads_it():
    class Renamed(torch_private.EditsLoadedState, nn.PReLU):
        def edit_loaded_state(self, state, prefix):
            state[f"{prefix}weight"] = state.pop(f"{prefix}slope")

    model = nn.Sequential(Renamed())
    model.load_state_dict({"0.slope": torch.tensor([3.0])})
    assert model[0].weight == 3


def test_dispatch_mode_sees_operators_and_their_arguments():
    seen = []

    class Recorder(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            named = torch_private.named_arguments(func, args, kwargs or {})
            written = torch_private.written_arguments(func, args, kwargs or {})
            seen.append((named["dim"], [tensor is x for tensor in written]))
            return func(*args, **kwargs or {})

    x = torch.ones(2, 3)
    assert not torch_private.in_dispatch_mode()
    with Recorder() as mode:
        assert torch_private.in_dispatch_mode()
        x.sort()
        mode.suspended(x.softmax, 0)
        x.cumsum_(1)
    assert seen == [(-1, []), (1, [True])]


def test_version_counts_a_change_through_a_view():
    x = torch.ones(2)
    before = torch_private.version_of(x)
    x[0].zero_()
    assert torch_private.version_of(x) > before


def test_forward_of_an_autograd_function_is_told_from_no_grad():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(torch_private.in_autograd_function())

    assert Asks.apply(torch.ones(1))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not torch_private.in_autograd_function()


def test_tensor_hooks_are_suspended_and_come_back():
    x, calls = torch.ones((), requires_grad=True), []
    assert not torch_private.has_gradient_hooks(x)
    x.register_post_accumulate_grad_hook(calls.append)
    assert torch_private.has_gradient_hooks(x)
    x.register_hook(lambda grad: 5 * grad)
    with torch_private.without_tensor_hooks([x]):
        assert not torch_private.has_gradient_hooks(x)
        (2 * x).backward()
    (2 * x).backward()
    assert x.grad == 12 and len(calls) == 1


def test_nodes_are_numbered_in_order():
    x = torch.ones((), requires_grad=True)
    before, number, after = 2 * x, torch_private.next_node_number(), 3 * x
    numbers = [torch_private.number_of_node(y.grad_fn) for y in (before, after)]
    assert numbers == [number - 1, number]


@pytest.fixture
def one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    leave_group()


@pytest.mark.usefixtures("one_rank")
def test_calls_of_a_distributed_model_count_as_one():
    layer, x = nn.Linear(1, 1), torch.ones(1)
    wrapper = nn.parallel.DistributedDataParallel(layer)
    for calls in (2, 3, 1):
        with torch_private.as_one_forward_pass(wrapper) as finish:
            finish(sum(wrapper(x) for _ in range(calls))).backward()
    assert layer.bias.grad == 6

    layer.forward = lambda rows: rows["x"].device
    with torch_private.as_one_forward_pass(wrapper):
        wrapper.device_type, wrapper.device_ids = "meta", [0]
        assert wrapper(rows={"x": x}).type == "meta"
