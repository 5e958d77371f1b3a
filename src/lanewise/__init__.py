"""Write, run and debug AMD matrix-core kernels on any CPU, with the bits the GPU would give."""

from importlib import import_module
from typing import TYPE_CHECKING

from lanewise.errors import Error as Error
from lanewise.errors import KernelError as KernelError

# Names load on first use, so that a catalogue query pays for neither NumPy nor LLVM.
_HOMES: dict[str, str] = {
    "Target": "lanewise.targets",
}

if TYPE_CHECKING:
    from lanewise.targets import Target as Target


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'lanewise' has no attribute {name!r}")
    module = import_module(_HOMES[name])
    globals()[name] = module if module.__name__ == f"lanewise.{name}" else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
