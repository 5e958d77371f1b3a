"""One matrix instruction on one target, with its wave size, formats and modifiers settled."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import index
from typing import TYPE_CHECKING, Any, NamedTuple

from lanewise.errors import Error
from lanewise.formats import SCALE_FORMATS, U2, Format
from lanewise.matrix import evidence, modifiers, placement, rounding
from lanewise.matrix.catalogue import Entry, Family
from lanewise.matrix.layout import REGISTER_BITS, Layout, Location
from lanewise.targets import Target

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray


_OPERANDS = {
    spelling: name
    for name, spellings in {
        "A": "a",
        "B": "b",
        "C": "c",
        "D": "d",
        "index": "index indices k",
        "scale_a": "scalea ascale sa",
        "scale_b": "scaleb bscale sb",
    }.items()
    for spelling in spellings.split()
}

# Cycles at the start of an MFMA in which no vector instruction can run, by AMD's calculator: dense, then sparse.
_BLOCKING_CYCLES = {"cdna1": (8,), "cdna2": (4,), "cdna3": (4, 8)}


class Held(NamedTuple):
    """An element, and its place in a lane. A sparse A and its index give the stored column, from 0 to K/2 - 1."""

    row: int
    col: int
    block: int
    register: int
    low_bit: int
    bit_count: int


@dataclass(frozen=True, repr=False)
class MatrixInstruction:
    """D = A B + C for `blocks` independent problems, with A of m x k and B of k x n. Get one from `lw.instruction`."""

    target: Target
    name: str
    wave: int
    a: Format
    b: Format
    entry: Entry = field(compare=False)
    settings: tuple[tuple[str, int], ...] = ()  # the modifiers that are not 0, apart from those that select a and b

    def __str__(self) -> str:
        return f"{self.name} on {self.target}"

    def __repr__(self) -> str:
        return f"<{self.title}>"

    @property
    def title(self) -> str:
        """The name and target, and every choice that the name leaves open."""
        choices = [f"wave{self.wave}"] if len(self.target.wave_sizes) > 1 else []
        choices += [f"{self.a} × {self.b}"] if len(self.a_formats) > 1 else []
        return ", ".join([str(self), *choices, *(f"{name}:{value}" for name, value in self.settings)])

    @property
    def family(self) -> Family:
        return self.entry.family

    @property
    def opcode(self) -> int:
        """In the VOP3P encoding. A scaled instruction is a prefix followed by the plain one, and has its opcode."""
        return self.entry.opcode

    @property
    def intrinsic(self) -> str:
        """LLVM's name, without the suffixes of overloaded types."""
        return self.entry.intrinsic

    @property
    def m(self) -> int:
        return self.entry.shape[0]

    @property
    def n(self) -> int:
        return self.entry.shape[1]

    @property
    def k(self) -> int:
        return self.entry.shape[2]

    @property
    def blocks(self) -> int:
        return self.entry.blocks

    @property
    def c(self) -> Format:
        return self.entry.result.c

    @property
    def d(self) -> Format:
        return self.entry.result.d

    @property
    def a_formats(self) -> tuple[Format, ...]:
        return self.entry.inputs.a

    @property
    def b_formats(self) -> tuple[Format, ...]:
        return self.entry.inputs.b

    @property
    def sparse(self) -> bool:
        return self.family in ("smfmac", "swmmac")

    @property
    def mixed(self) -> bool:
        """Whether this is an f8f6f4 instruction, whose modifiers choose the width of A and of B."""
        return self.a_formats[0].bits != self.a_formats[-1].bits

    @property
    def scale_block(self) -> int:
        """How many products share a scale; 0 without scales."""
        return self.entry.scale_block

    @property
    def scaled(self) -> bool:
        return self.scale_block > 0

    @property
    def products(self) -> int:
        """How many products go into one element of D."""
        return self.k // 2 if self.sparse else self.k

    @property
    def index_sets(self) -> int:
        """How many sets of indices a modifier can choose from; 0 if dense."""
        return max(1, REGISTER_BITS // (2 * self.layout("index").slots)) if self.sparse else 0

    @property
    def operations(self) -> int:
        """Multiplications and additions, counting a sparse A as dense."""
        return 2 * self.m * self.n * self.k * self.blocks

    @property
    def cycles(self) -> int | None:
        """None where no figure is public."""
        if self.entry.cycles and self.mixed and 8 in (self.a.bits, self.b.bits):
            return 2 * self.entry.cycles
        return self.entry.cycles

    @property
    def passes(self) -> int | None:
        """The unit of an MFMA's wait states."""
        return self.cycles and self.cycles // 4

    @property
    def operations_per_cycle(self) -> int | None:
        """Of a compute unit, which has four SIMDs on CDNA and two on RDNA."""
        return self.cycles and self.operations // self.cycles * (4 if self.target.has("agprs") else 2)

    @property
    def coexecution_cycles(self) -> int | None:
        """Cycles in which vector instructions can run beside this one; None where no figure is public."""
        generation = self.target.generation
        if self.cycles is None or generation == "cdna4":
            return None
        on_vector_unit = self.a.bits == 64 or (generation == "cdna3" and self.a.fraction_bits == 23)
        if on_vector_unit or generation not in _BLOCKING_CYCLES:
            return 0
        return self.cycles - _BLOCKING_CYCLES[generation][self.sparse]

    @cached_property
    def arithmetic(self) -> rounding.Arithmetic:
        return rounding.arithmetic_of(self)

    @property
    def arithmetic_evidence(self) -> evidence.Evidence:
        return evidence.arithmetic_evidence(self)

    @property
    def layout_evidence(self) -> evidence.Evidence:
        return evidence.layout_evidence(self)

    @property
    def exact(self) -> bool:
        """Whether the bits of the result are established, so that they should equal a GPU's."""
        return "unknown" not in (self.arithmetic_evidence.grade, self.layout_evidence.grade)

    @cached_property
    def legal_modifiers(self) -> dict[str, modifiers.Modifier]:
        return modifiers.legal_modifiers(self)

    @property
    def modifiers(self) -> dict[str, int]:
        """What to write in assembly for these formats and settings."""
        return modifiers.format_modifiers(self) | dict(self.settings)

    def modifier(self, name: str) -> int:
        """The value in `settings`, or 0."""
        return dict(self.settings).get(name, 0)

    def modified(self, **given: Any) -> "MatrixInstruction":
        """The same instruction with modifiers set, by LLVM's names. Those that select formats change `a` and `b`."""
        return _modified(self, tuple(modifiers.read_modifiers(self, given).items())) if given else self

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """A sparse instruction adds to D, and has an index in place of C."""
        third = ("D", "index") if self.sparse else ("C", "D")
        return ("A", "B", *third, *(("scale_a", "scale_b") if self.scaled else ()))

    def operand(self, name: str) -> str:
        """An operand's name as `operands` spells it."""
        if name in self.operands:
            return name
        found = _OPERANDS.get(str(name).strip().lower().replace("_", "").replace("-", ""))
        if found is None or found not in self.operands:
            hint = " (a sparse instruction adds to D)" if found == "C" else ""
            raise Error(f"{self} has no operand {name!r}{hint}; it has {', '.join(self.operands)}")
        return found

    def format(self, operand: str) -> Format:
        operand = self.operand(operand)
        if operand in ("scale_a", "scale_b"):
            return SCALE_FORMATS[self.modifier(f"matrix_{operand[-1]}_scale_fmt")]
        return {"A": self.a, "B": self.b, "C": self.c, "D": self.d, "index": U2}[operand]

    def stored_shape(self, operand: str) -> tuple[int, int]:
        """Rows and columns of what the registers hold: a sparse A and its index have K/2 columns."""
        operand = self.operand(operand)
        if operand in ("scale_a", "scale_b"):
            return self.m if operand == "scale_a" else self.n, self.k // self.scale_block
        if operand in ("A", "index"):
            return self.m, self.products
        return (self.k if operand == "B" else self.m), self.n

    def shape(self, operand: str) -> tuple[int, int]:
        """Rows and columns as `locate` counts them: a sparse A and its index have K columns."""
        return (self.m, self.k) if self.operand(operand) in ("A", "index") else self.stored_shape(operand)

    @cached_property
    def registers(self) -> dict[str, int]:
        """How many registers each operand takes."""
        return {operand: self.layout(operand).registers for operand in self.operands}

    def layout(self, operand: str, **given: Any) -> Layout:
        """The map between slots of lanes and the elements of `stored_shape`."""
        inst = self.modified(**given) if given else self
        operand = inst.operand(operand)
        if operand not in inst._layouts:
            inst._layouts[operand] = placement.place(inst, operand)
        return inst._layouts[operand]

    @cached_property
    def _layouts(self) -> dict[str, Layout]:
        return {}

    def locate(self, operand: str, row: int, col: int, block: int = 0, **given: Any) -> list[Location]:
        """Where the instruction reads or writes an element: one (lane, register, low_bit, bit_count) for each copy.

        In a sparse A or its index, four neighbouring columns share a location, which spans both values kept of them.
        """
        operand = self.operand(operand)
        layout = self.layout(operand, **given)
        blocks, rows, columns = layout.shape
        paired = operand in ("A", "index") and columns != self.k
        block = self._within("block", block, blocks, operand)
        row = self._within("row", row, rows, operand)
        col = self._within("column", col, columns << paired, operand)
        return layout.locate(block, row, col // 4 * 2, 2) if paired else layout.locate(block, row, col)

    def elements(self, operand: str, lane: int, register: int | None = None, **given: Any) -> list[Held]:
        """The elements that have bits in a lane, or in one register of it. The reverse of `locate`."""
        layout = self.layout(operand, **given)
        held = [
            Held(row, col, block, *location[1:])
            for location, (block, row, col) in layout.held(self._within("lane", lane, self.wave, operand))
        ]
        if register is None:
            return held
        register = self._within("register", register, layout.registers, operand)
        return [
            each for each in held if 0 <= register - each.register <= (each.low_bit + layout.width - 1) // REGISTER_BITS
        ]

    def _within(self, what: str, value: int, size: int, operand: str) -> int:
        try:
            if 0 <= (number := index(value)) < size:
                return number
        except TypeError:
            pass
        legal = f"{what}s 0 to {size - 1}" if size > 1 else f"only {what} 0"
        raise Error(f"there is no {what} {value!r}: {operand} of {self} has {legal}")

    def pack(self, operand: str, matrix: "ArrayLike", **given: Any) -> "NDArray[np.uint32]":
        """The registers that hold a matrix, as uint32[register, lane]. Several blocks make a leading axis.

        Floats are rounded to the operand's format; unsigned integers as wide as its dtype are taken as bit patterns.
        For a sparse A or its index, give the dense 2:4 matrix, or the K/2 stored columns.
        """
        from lanewise.matrix.packing import pack

        return pack(self.modified(**given), self.operand(operand), matrix)

    def unpack(
        self, operand: str, registers: "ArrayLike", index: "ArrayLike | None" = None, **given: Any
    ) -> "NDArray[Any]":
        """The matrix in uint32[register, lane]. A sparse A comes as stored, or dense if given its `index` registers."""
        from lanewise.matrix.packing import unpack

        return unpack(self.modified(**given), self.operand(operand), registers, index)

    def svg(self, *operands: str, block: int = 0) -> str:
        """A picture of one block: of the operands named, or else of them all."""
        from lanewise.matrix.drawing import svg

        return svg(self, tuple(map(self.operand, operands)), block)

    def html(self) -> str:
        """A self-contained page on which pointing at an element of D lights up what feeds it."""
        from lanewise.matrix.drawing import page

        return page(self)

    def _repr_svg_(self) -> str:
        return self.svg()


@lru_cache(maxsize=4096)
def _modified(inst: MatrixInstruction, changes: tuple[tuple[str, int], ...]) -> MatrixInstruction:
    settings = dict(inst.settings + changes)
    a, b = modifiers.selected_formats(inst, settings)
    selecting = modifiers.format_modifiers(inst)
    kept = tuple(sorted((name, value) for name, value in settings.items() if value and name not in selecting))
    result = replace(inst, a=a, b=b, settings=kept)
    modifiers.check_together(result)
    return result
