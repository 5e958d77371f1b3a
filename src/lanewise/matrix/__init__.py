"""The catalogue of matrix instructions, and where their operands lie in registers. Only packing loads NumPy."""

from lanewise.matrix.evidence import Evidence
from lanewise.matrix.layout import BLOCK, COLUMN, ROW, Layout, Location
from lanewise.matrix.model import MatrixInstruction
from lanewise.matrix.queries import instruction, instructions
from lanewise.matrix.rounding import Arithmetic

__all__ = [
    "BLOCK",
    "COLUMN",
    "ROW",
    "Arithmetic",
    "Evidence",
    "Layout",
    "Location",
    "MatrixInstruction",
    "instruction",
    "instructions",
]
