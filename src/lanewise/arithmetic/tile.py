"""D += A B for one tile: the loops that the emulator and `lw.matmul` share.

Operands are unpacked into panels. Then each patch of four rows and one vector of columns takes the fast path along
all of K, and is done again by the general path if anything about it was out of the ordinary.
"""

from functools import reduce
from operator import or_
from typing import NamedTuple

from lanewise.arithmetic import fast
from lanewise.arithmetic.general import general_dot
from lanewise.arithmetic.panel import ROWS, Panel, Patch
from lanewise.arithmetic.rule import Rule
from lanewise.arithmetic.unpack import Source, look_up, unpack
from lanewise.llvm.control import Variable, allocate, for_range, if_, routine
from lanewise.llvm.types import i32, i64, ptr, u8
from lanewise.llvm.value import Operand, Value, concatenate, const


class Grid(NamedTuple):
    """Where the accumulators lie. The blocks of an instruction stand side by side, as more columns."""

    rows: tuple[int, ...]  # the byte offset of each row
    strips: tuple[int, ...]  # the byte offset to add for each vector of columns
    block_columns: int


class Extent(NamedTuple):
    """How much of a tile is in use."""

    rows: Operand
    strips: Operand
    products: Operand


class Tile(NamedTuple):
    rule: Rule
    grid: Grid
    a: Source
    b: Source
    a_extra: Source | None = None  # scales, or sparse indices
    b_extra: Source | None = None

    @property
    def panels(self) -> tuple[Panel, Panel]:
        sparse = len(self.a.places) != len(self.b.places)
        return Panel(self.rule, "a", len(self.a.places), sparse), Panel(self.rule, "b", len(self.b.places), sparse)


class Product:
    """The operands of a tile, unpacked on the stack. Once this is made, their memory may be overwritten."""

    def __init__(
        self, tile: Tile, a: Value, b: Value, a_extra: Value, b_extra: Value, extent: Extent | None = None
    ) -> None:
        self._tile, self._whole = tile, extent is None
        a_panel, b_panel = tile.panels
        self._extent = extent or Extent(len(tile.grid.rows), len(tile.b.strips), a_panel.depth)
        rows, b_strips, products = self._extent
        a_strips = len(tile.a.strips) if self._whole else (rows + (tile.rule.lanes - 1)) // tile.rule.lanes
        self._a = allocate(len(tile.a.strips) * a_panel.strip_size)
        self._b = allocate(len(tile.b.strips) * b_panel.strip_size)
        b_depth = products * (1 + b_panel.sparse)
        unpack(self._a, a, a_extra, a_strips, products, panel=a_panel, source=tile.a, extra=tile.a_extra)
        unpack(self._b, b, b_extra, b_strips, b_depth, panel=b_panel, source=tile.b, extra=tile.b_extra)

    def add_to(self, accumulators: Value) -> None:
        _multiply(
            accumulators, self._a, self._b, *self._extent,
            panels=self._tile.panels, grid=self._tile.grid, whole=self._whole,
        )  # fmt: skip


@routine(None, ptr, ptr, ptr, i64, i64, i64)
def _multiply(d: Value, a: Value, b: Value, *used: Value, panels: tuple[Panel, Panel], grid: Grid, whole: bool) -> None:
    rule = panels[0].rule
    extent = Extent(len(grid.rows), len(grid.strips), panels[0].depth) if whole else Extent(*used)
    offsets = tuple(offset - grid.rows[0] for offset in grid.rows[:ROWS])
    own_rows = grid.block_columns < rule.lanes
    with for_range(0, extent.strips) as strip:
        b_strip, columns = b + strip * panels[1].strip_size, d + look_up(grid.strips, strip)
        blocks = [index * rule.lanes // grid.block_columns for index in range(len(grid.strips))]
        first_row = look_up([block * len(grid.rows) for block in blocks], strip)
        with for_range(0, extent.rows, ROWS) as row:
            place = (first_row + row).unsigned
            a_strip, a_lane = a + place // rule.lanes * panels[0].strip_size, place % rule.lanes
            corner = columns + look_up(grid.rows[::ROWS], row >> 2)
            patch = Patch(*panels, a_strip, None if own_rows else a_lane, b_strip)
            c = concatenate([(corner + offset).load(rule.accumulator[rule.lanes], 16) for offset in offsets])
            result, doubtful = _fast_patch(patch, c, extent.products)
            unusual = panels[0].unusual(a_strip).load(u8) | panels[1].unusual(b_strip).load(u8)
            with if_(doubtful | (unusual != 0), likely=False) as otherwise:
                if rule.d.is_float:
                    _general_patch(
                        corner, a_strip, a_lane, b_strip, extent.products,
                        panels=panels, offsets=offsets, own_rows=own_rows,
                    )  # fmt: skip
                otherwise()
                for offset, values in zip(offsets, fast.rows_of(result), strict=True):
                    (corner + offset).store(values, 16)


def _fast_patch(patch: Patch, c: Value, products: Operand) -> tuple[Value, Value]:
    """The new accumulators, and whether any of them is in doubt."""
    rule = patch.rule
    doubts = Variable(const(i32[rule.lanes], 0))

    def doubt(lanes: Value) -> None:
        mask = lanes.signed.to(i32)
        doubts.value |= mask if mask.type.lanes == rule.lanes else reduce(or_, fast.rows_of(mask))

    path = fast.PATHS[rule.arithmetic.algorithm]
    stride = rule.products if path.whole_instruction else rule.arithmetic.step
    c = path.start(patch, c, doubt)
    if isinstance(products, int) and products == stride:
        c = path.step(patch, c, doubt)
    else:
        running = Variable(c)
        with for_range(0, products, stride) as first:
            running.value = path.step(patch.skip(first.unsigned), running.value, doubt)
        c = running.value
    c = path.finish(patch, c, doubt)
    return c, (doubts.value < 0).any()


@routine(None, ptr, ptr, i64, ptr, i64)
def _general_patch(
    corner: Value, a_strip: Value, a_lane: Value, b_strip: Value, products: Value, *, panels: tuple[Panel, Panel],
    offsets: tuple[int, ...], own_rows: bool,
) -> None:  # fmt: skip
    rule = panels[0].rule
    patch = Patch(*panels, a_strip, None if own_rows else a_lane, b_strip)
    size = rule.factor[rule.lanes].size
    a, b, a_scales, b_scales = (allocate(rule.products * size) for _ in range(4))
    with for_range(0, ROWS) as row, for_range(0, products, rule.products) as first:
        with for_range(0, rule.products) as k:
            one = patch.skip(first + k)
            (a + k * size).store(one.a_row("values", 0, row))
            (b + k * size).store(one.b_row("values", 0, row))
        if rule.scale_block:
            with for_range(0, rule.products // rule.scale_block) as block:
                one = patch.skip(first + block * rule.scale_block)
                (a_scales + block * size).store(one.a_row("scales", 0, row))
                (b_scales + block * size).store(one.b_row("scales", 0, row))
        general_dot(corner + look_up(offsets, row), a, b, a_scales, b_scales, rule=rule)
