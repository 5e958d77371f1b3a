"""Memory instructions. Each checks all its lanes before it touches anything, so one that faults can run again."""

from lanewise.emulator.memory import buffer, flat, lds, scalar

__all__ = ["buffer", "flat", "lds", "scalar"]
