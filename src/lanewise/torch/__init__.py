"""Running a PyTorch model's products through a chip's arithmetic. See docs/operators.md."""

from importlib.util import find_spec

from lanewise.errors import Error

if find_spec("torch") is None:
    raise Error("lanewise.torch needs torch; install it with: pip install torch")

from lanewise.torch.emulation import Emulation, emulate

__all__ = ["Emulation", "emulate"]
