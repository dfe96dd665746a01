"""The output of a layer that may have returned it inside a tuple, which a graph does not record."""

from collections.abc import Iterator
from typing import Any

import torch

from loader.bridge.transforms import has_memory
from loader.errors import UnsupportedError, printable


class LoneOutput(torch.Tensor):
    """An ordinary tensor, but for what a tuple would answer differently: ``output[0]`` and unpacking."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _path = ""

    def _refusal(self) -> UnsupportedError:
        return UnsupportedError(
            f"The graph does not show whether {printable(self._path)} returned this tensor or a tuple around it. "
            "Use it as it is, write output[0, ...] for its first row, or export the model with "
            f"preserve_module_call_signature=({printable(repr(self._path))},)."
        )

    def __getitem__(self, index: Any) -> torch.Tensor:
        if type(index) is int:
            raise self._refusal()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[torch.Tensor]:
        raise self._refusal()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


def as_lone_output(tensor: torch.Tensor, path: str) -> torch.Tensor:
    if type(tensor) is not torch.Tensor or not has_memory(tensor):
        return tensor
    output = tensor.as_subclass(LoneOutput)
    output._path = path
    return output


def plain(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if type(value) is LoneOutput else value
