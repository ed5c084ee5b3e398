"""The norms run image layers channels-last, which a model must not notice."""

import contextlib
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastmine import per_sample_grad_norms

from .networks import Wired, loss, one_at_a_time, randomised, scripted


class NeedsRowMajor(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.is_contiguous()
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def changed_through_a_view(x):
    x.view(len(x), -1)[:, :7].mul_(3)
    return x


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.view(len(x), -1),
        lambda x: F.max_pool2d(x.relu_(), 2).view(len(x), -1),
        changed_through_a_view,
        NeedsRowMajor.apply,
        scripted("x.view([x.size(0), -1])"),
        lambda x: x.as_strided((len(x), 9), (x[0].numel(), 1)),
        lambda x: x,
    ],
)
def test_model_never_sees_another_layout(use):
    model, x = Wired(lambda m, x: use(m.a(x)), a=nn.Conv2d(2, 4, 3)), torch.randn(3, 2, 6, 6)
    found = per_sample_grad_norms(model, x, lambda y: loss(y.view(len(y), -1)))
    torch.testing.assert_close(found, one_at_a_time(model, [x]), rtol=1e-4, atol=0)


IMAGE_LAYERS = [
    lambda c: nn.Conv2d(c, c, 3, padding=1, groups=c),
    lambda c: nn.Conv2d(c, c, 1, 2, bias=False),
    lambda c: nn.Conv2d(c, c, 5, padding=2),
    lambda c: nn.Conv2d(c, c, 3, padding=1).requires_grad_(False),
    lambda c: nn.GroupNorm(1, c),
    lambda c: nn.GroupNorm(1, c, affine=False),
    lambda c: nn.BatchNorm2d(c).eval(),
    lambda c: nn.MaxPool2d(2, ceil_mode=True),
    lambda c: nn.AvgPool2d(3, 1, 1),
    lambda c: nn.AdaptiveAvgPool2d((1, 2)),
    lambda c: nn.Upsample(scale_factor=2, mode="bilinear"),
    lambda c: nn.SiLU(inplace=True),
    lambda c: Wired(lambda _, x: x * x.mean((2, 3), True).sigmoid() + x.flip(3)),
    lambda c: Wired(lambda _, x: torch.cat([x, x.tanh()], 2)),
]


@pytest.mark.parametrize("seed", range(60))
def test_drawn_image_network_equals_autograd(seed):
    draw = random.Random(seed)
    channels, sides = draw.choice([2, 3, 17]), draw.choices([1, 2, 9], k=2)
    first = nn.Conv2d(1, channels, 1).requires_grad_(draw.random() < 0.7)
    middle = [layer(channels) for layer in draw.choices(IMAGE_LAYERS, k=4)]
    model = randomised(nn.Sequential(first, *middle, nn.GroupNorm(1, channels)))
    x = torch.randn(3, 1, *sides).double()
    torch.testing.assert_close(per_sample_grad_norms(model, x, loss), one_at_a_time(model, [x]))


def test_group_norm_of_offset_channels_keeps_its_digits():
    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4)), torch.randn(3, 2, 12, 12)
    nn.init.constant_(model[0].bias, 100)
    found = per_sample_grad_norms(model, x, loss)
    expected = one_at_a_time(model.double(), [x.double()]).float()
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=0)


class ViewsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad.view(len(grad), -1).view_as(grad)


def hooked(x):
    x.register_hook(lambda grad: 2 * grad.view(len(grad), -1).view_as(grad))
    return x


@pytest.mark.parametrize("use", [ViewsItsGradient.apply, hooked])
def test_backward_code_never_sees_another_layout(use):
    model = Wired(lambda m, x: m.b(use(m.a(x))), a=nn.Conv2d(2, 4, 3), b=nn.Conv2d(4, 4, 1))
    model, x = model.double(), torch.randn(3, 2, 6, 6).double()
    torch.testing.assert_close(per_sample_grad_norms(model, x, loss), one_at_a_time(model, [x]))


@pytest.mark.parametrize("fails", [False, True])
def test_features_that_a_hook_keeps_have_the_usual_layout(fails):
    model, kept = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 1)), []
    model[0].register_forward_hook(lambda _, __, output: kept.append(output))
    with pytest.raises(ValueError, match="loss_fn") if fails else contextlib.nullcontext():
        per_sample_grad_norms(model, torch.randn(3, 2, 6, 6), torch.sin if fails else loss)
    assert [features.is_contiguous() for features in kept] == [True]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.mul_(3),
        lambda x: x[:, 0].sub_(1),
        lambda x: x.detach().__iadd__(1),
        lambda x: x.__setitem__(..., x.cos()),
        lambda x: F.leaky_relu(x, 0.3, True),
    ],
)
def test_repeated_pass_starts_from_the_same_inputs_and_random_state(change):
    def wiring(m, x, hide):
        change(x)
        output = m.a(F.dropout(x))
        return types.SimpleNamespace(rows=output) if hide else output

    def run(hide, loss_fn):
        torch.manual_seed(0)
        model = Wired(lambda m, x: wiring(m, x, hide), a=nn.Conv2d(2, 4, 3))
        x = torch.randn(3, 2, 6, 6)
        return per_sample_grad_norms(model, x, loss_fn), x, torch.rand(())

    torch.testing.assert_close(run(True, lambda output: loss(output.rows)), run(False, loss))
