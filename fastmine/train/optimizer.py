"""AdaGrad and Adam, through torch's functions. Its classes import the compiler, for a second."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam

from fastmine.train.recipe import Recipe


class Optimizer:
    """Steps as `torch.optim.Adagrad` and `Adam` do at their defaults, and names its state alike."""

    def __init__(self, parameters: Iterable[Tensor], recipe: Recipe) -> None:
        self.parameters, self.is_adam = list(parameters), recipe.optimizer == "adam"
        starts = {"exp_avg": 0, "exp_avg_sq": 0} if self.is_adam else {"sum": recipe.accumulator}
        self.slots = {
            name: [torch.full_like(parameter, start) for parameter in self.parameters]
            for name, start in starts.items()
        }
        self.slots["step"] = [torch.zeros(()) for _ in self.parameters]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        weights, slots = self.parameters, self.slots
        grads = [weight.grad for weight in weights if weight.grad is not None]
        assert len(grads) == len(weights)
        common: dict = {"lr": rate, "weight_decay": 0, "maximize": False}
        if self.is_adam:
            moments = slots["exp_avg"], slots["exp_avg_sq"]
            common |= {"amsgrad": False, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
            adam(weights, grads, *moments, [], slots["step"], **common)
        else:
            adagrad(weights, grads, slots["sum"], slots["step"], lr_decay=0, eps=1e-10, **common)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{index}/{name}": tensor
            for name, tensors in self.slots.items()
            for index, tensor in enumerate(tensors)
        }

    def restore(self, saved: dict[str, Tensor]) -> None:
        # Format 1 holds no state for Adam before its first step.
        for key, tensor in self.state().items() if saved else ():
            tensor.copy_(saved[key])
