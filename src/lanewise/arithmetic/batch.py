"""Whole matrices through the tile arithmetic. Each tile copies what it needs to the stack, a little of K at a time."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.arithmetic.panel import ROWS
from lanewise.arithmetic.rule import Rule
from lanewise.arithmetic.tile import Extent, Grid, Product, Tile
from lanewise.arithmetic.unpack import Source
from lanewise.formats import Format
from lanewise.llvm import jit
from lanewise.llvm.control import allocate, default_float_mode, define, for_range, if_, invoke, routine
from lanewise.llvm.function import Function
from lanewise.llvm.types import i64, integer, ptr, u32
from lanewise.llvm.value import Value, concatenate, const, copy_bytes, minimum

_SIDE = 128  # the most rows and columns of a tile
_LINE = _SIDE * 4  # bytes that hold one word for each row, as a register does for each lane
_DEPTH = 32  # products unpacked at a time, unless one instruction has more
_PRODUCTS_PER_CALL = 1 << 25  # few enough for Ctrl-C to be felt at once
_PRODUCTS_PER_THREAD = 1 << 21  # fewer do not repay starting one


class Codes(NamedTuple):
    """An operand as unsigned integers [..., row of A or column of B, K]. K is whole instructions and whole words."""

    format: Format
    array: NDArray[Any]


def accumulate(rule: Rule, d: NDArray[Any], operands: list[Codes], threads: int) -> None:
    """d += A B, where `d` is contiguous and holds `rule.accumulator`, and batches broadcast to its own.

    `operands` are A and B, then A's scales or sparse indices, then B's scales.
    """
    *batch, rows, columns = d.shape
    products, depth = operands[0].array.shape[-1], max(_DEPTH, rule.products, 4 * rule.scale_block)
    lengths = [depth, depth * operands[1].array.shape[-1] // products, *[depth // (rule.scale_block or 1)] * 2]
    native = jit.native(_routine(rule, tuple(zip((each.format for each in operands), lengths, strict=False))))
    arrays = [each.array if each.array.itemsize in each.array.strides[-2:] else each.array.copy() for each in operands]
    views = _views(arrays, tuple(batch))
    threads, side = max(1, min(threads, d.size * products // _PRODUCTS_PER_THREAD)), _SIDE
    while (tiles := math.prod(batch) * -(-rows // side) * -(-columns // side)) < 4 * (threads - 1) and side > 32:
        side //= 2
    share = _PRODUCTS_PER_CALL // (max(16, min(side, rows)) * max(16, min(side, columns)) * max(depth, products))
    share = max(1, min(share, tiles // (8 * threads)) if threads > 1 else share)
    addresses = d.ctypes.data, views.ctypes.data

    def run(first: int) -> None:
        native(first, min(first + share, tiles), side, rows, columns, products, *addresses)

    if threads == 1:
        for first in range(0, tiles, share):
            run(first)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run, range(0, tiles, share)))


def _views(arrays: list[NDArray[Any]], batch: tuple[int, ...]) -> NDArray[np.int64]:
    """Each operand's strides along rows and along K, and then for each product, the address of each of its operands."""
    views = np.empty((2 + math.prod(batch), len(arrays)), np.int64)
    for index, array in enumerate(arrays):
        address: Any = array.ctypes.data
        for count, stride in zip(array.shape[:-2], array.strides, strict=False):
            address = np.add.outer(address, np.arange(count) * stride)
        views[:2, index] = array.strides[-2:]
        views[2:].reshape(*batch, -1)[..., index] = address
    return views


@cache
def _routine(rule: Rule, kinds: tuple[tuple[Format, int], ...]) -> Function:
    """`kinds` has each operand's format, and how many of its codes along K a tile holds."""

    def source(format: Format, length: int) -> Source:
        width = 8 * format.code_dtype.itemsize
        places = tuple((k * width // 32 * _LINE, k * width % 32) for k in range(length))
        return Source(format, width, tuple(range(0, _LINE, rule.lanes * 4)), places, _LINE)

    # Accumulators lie strip after strip, in the order in which they are used.
    vector = rule.accumulator[rule.lanes].size
    strip = _SIDE * vector
    grid = Grid(tuple(range(0, strip, vector)), tuple(range(0, strip * _SIDE // rule.lanes, strip)), _SIDE)
    parameters = [i64] * 6 + [ptr] * 2
    tiles = define("tiles", None, parameters, partial(_tiles, Tile(rule, grid, *(source(*kind) for kind in kinds))))

    def body(*arguments: Value) -> None:
        with default_float_mode():
            invoke(tiles, *arguments)

    return define("matmul", None, parameters, body)


def _parts(whole: Value, size: Value | int) -> Value:
    return (whole + size - 1) // size


def _tiles(
    tile: Tile, first: Value, stop: Value, side: Value, rows: Value, columns: Value, products: Value, d: Value,
    views: Value,
) -> None:  # fmt: skip
    rule, depth = tile.rule, len(tile.a.places)
    sources = [source for source in (tile.a, tile.b, tile.a_extra, tile.b_extra) if source]
    copies = [allocate(len(source.places) * source.width // 32 * _LINE) for source in sources]
    accumulators = allocate(_SIDE * _SIDE * rule.accumulator.size)
    down, across = _parts(rows, side), _parts(columns, side)
    with for_range(first, stop) as number:
        matrix, top, left = number // (down * across), number // across % down * side, number % across * side
        height, width = minimum(rows - top, side), minimum(columns - left, side)
        corner = d + ((matrix * rows + top) * columns + left) * rule.accumulator.size
        _move_accumulators(accumulators, corner, columns, height, width, rule=rule, inward=True)
        with for_range(0, products, depth) as done:
            now = minimum(products - done, depth)
            for index, (source, copy) in enumerate(zip(sources, copies, strict=True)):
                row_stride, k_stride, address = (
                    (views + (line * len(sources) + index) * 8).load(i64) for line in (0, 1, matrix + 2)
                )
                start, count = (left, width) if index % 2 else (top, height)
                k, length = done * len(source.places) // depth, now * len(source.places) // depth
                codes = address.to(ptr) + (start * row_stride + k * k_stride)
                _copy_codes(copy, codes, row_stride, k_stride, count, length, size=source.width // 8, lanes=rule.lanes)
            a, b, a_extra, b_extra, *_ = *copies, const(ptr, 0), const(ptr, 0)
            Product(tile, a, b, a_extra, b_extra, Extent(height, _parts(width, rule.lanes), now)).add_to(accumulators)
        _move_accumulators(accumulators, corner, columns, height, width, rule=rule, inward=False)


def _move_accumulators(
    accumulators: Value, corner: Value, columns: Value, height: Value, width: Value, *, rule: Rule, inward: bool
) -> None:
    """Between a tile and D. Going inward, what lies past D's edge is cleared."""
    size, vector = rule.accumulator.size, rule.accumulator[rule.lanes]
    with for_range(0, _parts(height, ROWS) * ROWS if inward else height) as row, for_range(0, width, rule.lanes) as x:
        inside, outside = accumulators + (x * _SIDE + row * rule.lanes) * size, corner + (row * columns + x) * size
        target, source = (inside, outside) if inward else (outside, inside)
        with if_((row < height) & (x + rule.lanes <= width)) as otherwise:
            target.store(source.load(vector))
            otherwise()
            if inward:
                target.store(const(vector, 0))
            with if_(row < height):
                copy_bytes(target, source, (width - x) * size)


@routine(None, ptr, ptr, i64, i64, i64, i64)
def _copy_codes(
    lines: Value, codes: Value, row_stride: Value, k_stride: Value, rows: Value, length: Value, *, size: int, lanes: int
) -> None:
    """Lays codes of `size` bytes out as in registers. One of the strides is `size`. Rows are padded with zeros."""
    words, whole_rows = _parts(length * size, 4), rows & -lanes
    with if_(whole_rows != rows), for_range(0, words) as word:
        (lines + (word * _LINE + whole_rows * 4)).store(const(u32[lanes], 0))
    with if_(k_stride == size) as otherwise:
        with for_range(0, rows) as row, for_range(0, words) as word:
            (lines + (word * _LINE + row * 4)).store((codes + (row * row_stride + word * 4)).load(u32))
        otherwise()
        with for_range(0, length, max(1, 4 // size)) as k:
            line, source = lines + k * (size * _SIDE), codes + k * k_stride
            with for_range(0, whole_rows, lanes) as row:
                _interleave(line + row * 4, source + row * size, k_stride, size, lanes)
            with for_range(whole_rows, rows) as row:
                _interleave(line + row * 4, source + row * size, k_stride, size, 1)


def _interleave(line: Value, source: Value, k_stride: Value, size: int, rows: int) -> None:
    """The next word of each of some neighbouring rows, or for f64 the next two."""
    if size == 8:
        halves = source.load(u32[2 * rows])
        line.store(halves[::2])
        (line + _LINE).store(halves[1::2])
    else:
        count = 4 // size
        together = concatenate([(source + k * k_stride).load(integer(8 * size)[rows]) for k in range(count)])
        line.store(together.shuffle(k * rows + row for row in range(rows) for k in range(count)))
