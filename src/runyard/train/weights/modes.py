"""Which parts of a model are in train mode and which in eval mode. That is settled once, at the start."""

from collections.abc import Iterator

from torch import nn


def enter_train_mode(model: nn.Module) -> None:
    """`from_pretrained` gives a model in eval mode, in which it would train without its dropout.

    Frozen parts keep their modes, and so does a layer that alone was put in eval mode.
    """
    kept = [module for module in _kept(model) if not module.training]
    model.train()
    for module in kept:
        module.training = False


def _kept(module: nn.Module) -> Iterator[nn.Module]:
    weights = list(module.parameters())
    if weights and not any(weight.requires_grad for weight in weights):
        yield from module.modules()
        return
    for child in module.children():
        if module.training and not list(child.children()):
            yield child
        else:
            yield from _kept(child)


class Modes:
    """The modes that a model's parts have now. No checkpoint holds them, so no change may last."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modes = [(module, module.training) for module in model.modules()]

    def restore(self) -> None:
        if all(module.training == mode for module, mode in self._modes):
            return
        self._model.train()  # a module may do more in it than set its flag
        for module, mode in self._modes:
            module.training = mode
