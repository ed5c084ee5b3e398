import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastmine import ImportanceSampler


def squared_error(outputs, targets):
    return (outputs[:, 0] - targets).square()


def regression(targets, **options):
    """A model that predicts 0, so that a sample's score is twice its target's size."""
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.bias)
    inputs = torch.zeros(len(targets), 1)
    return ImportanceSampler(model, inputs, targets, squared_error, batch_size=32, **options)


def test_tau_is_the_papers():
    targets = torch.randn(50)
    sampler = regression(targets)
    loss = sampler.loss()
    drawn = targets[sampler.indices[0]]
    g = drawn.abs() / drawn.abs().sum()
    tau = (1 - (g - 1 / 32).square().sum() / g.square().sum()) ** -0.5
    assert sampler.tau == pytest.approx(0.1 * tau.item(), rel=1e-5)
    assert (sampler.presample, sampler.threshold) == (96, 2)
    assert loss.item() == pytest.approx(drawn.square().mean().item())


def test_switch_turns_on_for_uneven_scores_and_off_again():
    targets = torch.where(torch.arange(100) < 10, 1.0, 0.001)
    sampler = regression(targets)
    for step in range(60):
        if step == 40:
            targets.fill_(1)
        sampler.loss()
    assert sampler.indices.shape == (60, 32)
    assert sampler.by_importance[[0, 39, 59]].tolist() == [False, True, False]
    assert (sampler.indices[35:40] < 10).float().mean() > 0.9


@pytest.mark.parametrize("value", [0.0, math.nan])
def test_scores_that_say_nothing_give_a_uniform_draw(value):
    sampler = regression(torch.full((500,), value), threshold=0, momentum=0)
    sampler.loss()
    assert sampler.loss().item() == pytest.approx(value, nan_ok=True)
    assert sampler.tau == pytest.approx(1)
    assert len(sampler.indices[1].unique()) > 20


def test_scoring_leaves_running_statistics_alone():
    model = nn.Sequential(nn.Linear(3, 3), nn.InstanceNorm1d(2, track_running_stats=True))
    model.extend([nn.Flatten(), nn.Linear(6, 3)])
    inputs, soft_targets = torch.randn(9, 2, 3), torch.randn(9, 3).softmax(1)
    sampler = ImportanceSampler(model, inputs, soft_targets, batch_size=4, threshold=0)
    twin = copy.deepcopy(model)
    with torch.autocast("cpu"):
        sampler.loss()
        sampler.loss().backward()
        for rows in sampler.indices:
            twin(inputs[rows])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert sampler.by_importance[1] and model[0].weight.grad.any()


def test_batch_statistics_are_refused_unless_every_draw_is_uniform():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    arguments = model, torch.randn(9, 3), torch.arange(9) % 3
    sampler = ImportanceSampler(*arguments, batch_size=4)
    with pytest.raises(ValueError, match="layer '1' takes batch statistics"):
        sampler.loss()
    assert ImportanceSampler(*arguments, batch_size=4, threshold=torch.inf).loss() > 0
    model[1].eval()
    assert sampler.loss() > 0


def test_state_and_generator_resume_the_draws():
    targets, generator = torch.randn(50) ** 5, torch.Generator()
    first = regression(targets, threshold=0.5, generator=generator)
    for _ in range(5):
        first.loss()
    second = regression(targets, threshold=0.5, generator=copy.deepcopy(generator))
    second.load_state_dict(first.state_dict())
    assert first.loss() == second.loss()
    assert torch.equal(first.indices, second.indices)


def test_nested_inputs_outputs_and_targets_give_the_same_steps_as_plain_ones():
    class Nested(nn.Sequential):
        def forward(self, left, right):
            return {"logits": super().forward(left["x"] + right["x"]), "task": left["task"]}

    def loss_fn(outputs, targets):
        return F.cross_entropy(outputs["logits"], targets["class"], reduction="none")

    layer, x, targets = nn.Linear(3, 3), torch.randn(20, 3), torch.arange(20) % 3
    nested = Nested(layer), ({"x": x, "task": "sort"}, {"x": x})
    steps = []
    for arguments in (
        (layer, 2 * x, targets),
        (*nested, targets.numpy()),
        (*nested, {"class": targets}, loss_fn),
    ):
        torch.manual_seed(0)
        sampler = ImportanceSampler(*arguments, batch_size=8, threshold=0)
        gradient = torch.autograd.grad(sampler.loss() + sampler.loss(), layer.weight)
        steps.append((gradient, sampler.indices))
    torch.testing.assert_close(steps[1:], steps[:1] * 2)


def test_bad_argument_is_named():
    model, x, targets = nn.Linear(2, 2), torch.zeros(4, 2), torch.zeros(4).long()
    with pytest.raises(ValueError, match="targets has 3 rows but inputs has 4"):
        ImportanceSampler(model, x, targets[1:], batch_size=2)
    with pytest.raises(ValueError, match="presample must be at least 2"):
        ImportanceSampler(model, x, targets, batch_size=2, presample=1)
    with pytest.raises(ValueError, match="momentum must be below 1"):
        ImportanceSampler(model, x, targets, batch_size=2, momentum=1)
    with pytest.raises(ValueError, match="reduction='none'"):
        ImportanceSampler(model, x, targets, F.cross_entropy, batch_size=2).loss()
