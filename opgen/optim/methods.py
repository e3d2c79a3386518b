"""SGD, Adam and AdamW: their settings, and the spec that each applies. They follow `torch.optim`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from opgen.errors import ArgumentError
from opgen.optim.base import Optimizer
from opgen.optim.updates import Update
from opgen.runtime.arrays import adapter_of
from opgen.specs import optimizers as specs


def _number(value: Any, name: str, below: float = math.inf) -> float:
    adapter = adapter_of(value)
    number = adapter.number(value) if adapter and not value.shape else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 <= float(number) < below:
        wanted = "a finite number that is not negative" if below == math.inf else f"at least 0 and less than {below}"
        raise ArgumentError(f"{name} must be {wanted}, on the host, not {value!r}.")
    return float(number)


class SGD(Optimizer):
    """Gradient descent, with momentum if that is not 0."""

    _method = "SGD"
    _setting_names = ("lr", "momentum", "weight_decay", "nesterov")
    _moment_names = ("velocity",)
    _needs_moments = False

    def __init__(
        self, params: Any, lr: float = 1e-3, momentum: float = 0.0, weight_decay: float = 0.0, nesterov: bool = False
    ) -> None:
        self.lr, self.momentum, self.weight_decay, self.nesterov = lr, momentum, weight_decay, nesterov
        super().__init__(params)

    def _checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(settings["nesterov"], bool):
            raise ArgumentError(f"nesterov must be True or False, not {settings['nesterov']!r}.")
        return {name: value if name == "nesterov" else _number(value, name) for name, value in settings.items()}

    def _update(self, settings: Mapping[str, Any], step: int) -> Update:
        if settings["momentum"]:
            return Update(specs.momentum_update, specs.half_momentum_update, self._moment_names, dict(settings))
        arguments = {name: settings[name] for name in ("lr", "weight_decay")}
        return Update(specs.sgd_update, specs.half_sgd_update, (), arguments)


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). Weight decay is added to the gradient."""

    _method = "Adam"
    _setting_names = ("lr", "betas", "eps", "weight_decay")
    _moment_names = ("mean", "mean_square")
    _decoupled = False

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        super().__init__(params)

    def _checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        betas = settings["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ArgumentError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}.")
        betas = tuple(_number(beta, f"betas[{place}]", below=1) for place, beta in enumerate(betas))
        return {name: betas if name == "betas" else _number(value, name) for name, value in settings.items()}

    def _update(self, settings: Mapping[str, Any], step: int) -> Update:
        arguments: dict[str, Any] = {**settings, "step": step, "decoupled": self._decoupled}
        arguments["beta1"], arguments["beta2"] = arguments.pop("betas")
        return Update(specs.adam_update, specs.half_adam_update, self._moment_names, arguments)


class AdamW(Adam):
    """Adam with weight decay applied to the parameter itself (Loshchilov and Hutter, 2019)."""

    _method = "AdamW"
    _decoupled = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
