"""What `torch.cuda` would say of the active device. Launches are synchronous, so there is nothing to wait for."""

import os
import time
from collections.abc import Callable
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any, Self

import torch

from lanewise.errors import Error
from lanewise.targets import MAX_WORKGROUP_SIZE, Target, find_target
from lanewise.triton import placement

_REAL_GPUS: int = torch.cuda.device_count()
_HIP_VERSION = "7.0.0"
_numbers: dict[Target, int] = {}


def device_number(target: Target) -> int:
    return _numbers.setdefault(target, _REAL_GPUS + len(_numbers))


def torch_device() -> Any:
    return placement.GPU if redirect.cache_info().currsize else placement.CPU


def _target() -> Target:
    from triton.runtime import driver

    return find_target(driver.active.get_current_target().arch)


def get_device_capability(device: object = None) -> tuple[int, int]:
    target = _target()
    return target.major, int(target.name[-2])


def get_device_properties(device: object = None) -> SimpleNamespace:
    target, (major, minor) = _target(), get_device_capability()
    return SimpleNamespace(
        name=f"AMD {target} (lanewise)",
        gcnArchName=target.name,
        major=major,
        minor=minor,
        multi_processor_count=target.compute_units,
        warp_size=target.wave_size,
        shared_memory_per_block=target.lds_bytes,
        shared_memory_per_block_optin=target.lds_bytes,
        shared_memory_per_multiprocessor=target.lds_bytes,
        max_threads_per_block=MAX_WORKGROUP_SIZE,
        max_threads_per_multi_processor=2 * MAX_WORKGROUP_SIZE,
        regs_per_multiprocessor=64 << 10,
        L2_cache_size=4 << 20,
        total_memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
    )


def _always(value: object) -> Callable[..., Any]:
    return lambda *arguments, **keywords: value


class Event:
    """It reads the host's clock, so it times the emulator."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        self._seconds = time.perf_counter()

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1e3 * (end._seconds - self._seconds)

    wait = synchronize = _always(None)
    query = _always(True)


class _Scope:
    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class Stream(_Scope):
    cuda_stream, device = 0, placement.GPU
    wait_event = wait_stream = synchronize = _always(None)
    query = _always(True)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


class CUDAGraph:
    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise Error("lanewise runs each launch at once, and cannot capture a CUDA graph")


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


_IDLE = "synchronize init set_device set_stream empty_cache reset_peak_memory_stats reset_max_memory_allocated"
_NO_BYTES = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved"
# Each is an object of its own, as torch._dynamo keeps a table of rules by identity.
INTERFACE = SimpleNamespace(
    **{name: _always(None) for name in _IDLE.split()},
    **{name: _always(0) for name in _NO_BYTES.split()},
    **{name: _always(Stream()) for name in ("current_stream", "default_stream")},
    **{name: type(name, (_Scope,), {}) for name in ("device", "device_of")},
    **{name: partial(_seed) for name in ("manual_seed", "manual_seed_all")},
    is_available=_always(True),
    is_bf16_supported=_always(True),
    is_current_stream_capturing=_always(False),
    device_count=_always(1),
    current_device=_always(0),
    get_device_capability=get_device_capability,
    get_device_properties=get_device_properties,
    get_device_name=lambda device=None: get_device_properties().name,
    mem_get_info=lambda device=None: (get_device_properties().total_memory,) * 2,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    stream=lambda stream: _Scope(),
    Event=Event,
    Stream=Stream,
    CUDAGraph=CUDAGraph,
)


class _Generator(torch.Generator):  # type: ignore[misc]
    def __new__(cls, device: object = "cpu") -> Any:
        return super().__new__(cls, "cpu" if placement.names_gpu(device) else device)


def _redirect_autocast() -> None:
    initialize = torch.autocast.__init__

    @wraps(initialize)
    def on_host(context: Any, device_type: str, dtype: object = None, *arguments: object, **keywords: object) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        initialize(context, device_type, dtype, *arguments, **keywords)

    torch.autocast.__init__ = on_host


@cache
def redirect() -> None:
    vars(torch.cuda).update(vars(INTERFACE))
    vars(torch.cuda.nvtx).update({name: _always(None) for name in ("range_push", "range_pop", "mark")})
    torch.accelerator.synchronize = _always(None)
    torch.Tensor.record_stream = _always(None)
    torch.Generator = _Generator
    torch.version.hip, torch.version.cuda = _HIP_VERSION, None
    _redirect_autocast()
    placement.install()
