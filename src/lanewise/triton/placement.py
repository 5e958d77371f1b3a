"""Tensors that say they are on "cuda" while their memory is the host's.

Each storage is marked if it would be on the GPU. That is what lets a move between devices copy, and a move to the
same device alias, as they would there.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device

from lanewise.triton.operators import SUBSTITUTES

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_MARK = "on_emulated_gpu"
_Tensor = torch.Tensor
_ANSWERS: dict[object, object] = {
    _Tensor.device.__get__: GPU,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.get_device: 0,
}
KNOW_THE_TRUTH = ("torch.", "lanewise.")  # modules that choose their code by where the memory really is
_MOVES = (_Tensor.to, _Tensor.cuda, _Tensor.cpu, _Tensor.type_as)


def names_gpu(device: object) -> bool:
    return isinstance(device, int) or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _tensors(values: Iterable[Any]) -> Iterable[Any]:
    for value in values:
        if isinstance(value, _Tensor):
            yield value
        elif isinstance(value, tuple | list) and value and not isinstance(value[0], int | float):
            yield from _tensors(value)


def _on_gpu(tensor: Any) -> bool:
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), _MARK)


def any_on_gpu(values: Iterable[Any]) -> bool:
    with torch._C.DisableTorchFunction():
        return any(map(_on_gpu, _tensors(values)))


def _place_on_gpu(values: Iterable[Any], but: Iterable[Any] = ()) -> None:
    for tensor in _tensors(values):
        if tensor.is_cpu and torch._C._has_storage(tensor) and not any(tensor is other for other in but):
            setattr(tensor.untyped_storage(), _MARK, True)


def _caller() -> str:
    """The module whose call the modes are handling."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _move(function: Any, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
    copy = keywords.pop("copy", False)
    if function in (_Tensor.cuda, _Tensor.cpu):
        device, dtype, memory_format = GPU if function is _Tensor.cuda else CPU, None, keywords.get("memory_format")
    else:
        arguments = tuple(GPU if type(each) is int else each for each in arguments)
        keywords = {name: GPU if type(each) is int else each for name, each in keywords.items()}
        device, dtype, _, memory_format = torch._C._nn._parse_to(*arguments, **keywords)
        if any_on_gpu((*arguments, *keywords.values())):
            device = GPU
    was_on_gpu = _on_gpu(tensor)
    to_gpu = was_on_gpu if device is None else names_gpu(device)
    copy = copy or to_gpu != was_on_gpu
    moved = tensor.to(CPU if to_gpu else device, dtype, copy=copy, memory_format=memory_format or torch.preserve_format)
    if to_gpu:
        _place_on_gpu([moved])
    return moved


class _Placement(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: object, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        keywords = dict(keywords or {})
        if function in _ANSWERS and _on_gpu(arguments[0]):
            if not _caller().startswith(KNOW_THE_TRUTH):
                return _ANSWERS[function]
        elif function in _MOVES:
            return _move(function, *arguments, **keywords)
        elif function is _Tensor.pin_memory:
            return arguments[0].clone()
        elif function in (torch.device, torch._C._nn._parse_to):
            return function(*arguments, **keywords)
        keywords.pop("pin_memory", None)
        device = keywords.get("device")
        if device is None and function in _device._device_constructors():
            device = _device.CURRENT_DEVICE  # the mode of set_default_device comes after this one
        if names_gpu(device):
            keywords["device"] = CPU
        differs = function in SUBSTITUTES and any_on_gpu((*arguments, *keywords.values()))
        result = (partial(SUBSTITUTES[function], function) if differs else function)(*arguments, **keywords)
        if isinstance(result, _Tensor | tuple | list):
            inputs = list(_tensors((*arguments, *keywords.values())))
            to_gpu = any(map(_on_gpu, inputs)) if device is None else names_gpu(device)
            if function in (torch.as_tensor, torch.asarray) and device is not None and to_gpu != _on_gpu(result):
                result = torch.clone(result)
            if to_gpu:
                _place_on_gpu([result], but=inputs)
        return result


def _restore(storage: Any, location: str) -> Any:
    """For torch.load, whether the file was saved on a GPU or `map_location` names one."""
    if not names_gpu(location):
        return None
    setattr(storage, _MARK, True)
    return storage


def with_placement(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def placed(*arguments: Any, **keywords: Any) -> Any:
        is_on = any(isinstance(mode, _Placement) for mode in _get_current_function_mode_stack())
        with nullcontext() if is_on else _Placement():
            return function(*arguments, **keywords)

    return placed


def install() -> None:
    backward = torch.autograd.function.BackwardCFunction.apply

    def apply(context: Any, *gradients: Any) -> Any:
        with torch._C.DisableTorchFunction():
            _place_on_gpu(gradients)  # autograd makes them out of the mode's sight
        return backward(context, *gradients)

    torch.autograd.function.BackwardCFunction.apply = apply
    # A mode belongs to one thread, and is off inside the functions that it handles, such as `backward`.
    torch.autograd._engine_run_backward = with_placement(torch.autograd._engine_run_backward)
    threading.Thread._bootstrap_inner = with_placement(threading.Thread._bootstrap_inner)  # type: ignore[attr-defined]
    torch.serialization.register_package(0, lambda storage: None, _restore)
    _Placement().__enter__()
