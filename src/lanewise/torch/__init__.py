"""Running a PyTorch model's products through a chip's arithmetic. See docs/operators.md."""

from lanewise.torch.emulation import Emulation, emulate

__all__ = ["Emulation", "emulate"]
