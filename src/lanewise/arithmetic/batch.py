"""Whole matrices through the tile arithmetic: packing them into tiles, and the native loop over those."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.arithmetic.rule import Rule
from lanewise.arithmetic.tile import Extent, Grid, Product, Tile
from lanewise.arithmetic.unpack import Source
from lanewise.formats import Format
from lanewise.llvm import (
    Function,
    Value,
    allocate,
    const,
    copy_bytes,
    default_float_mode,
    define,
    fill_bytes,
    for_range,
    i64,
    invoke,
    jit,
    minimum,
    ptr,
)

_SMALL_SIDE, _SIDE = 16, 64  # rows and columns of a tile
_DEPTH = 32  # products unpacked at a time, unless one instruction has more
_MOST_PACKED = 1 << 24  # codes at a time, padding included
_PRODUCTS_PER_CALL = 1 << 25  # few enough for Ctrl-C to be felt at once
_PRODUCTS_PER_THREAD = 1 << 22  # fewer do not repay starting one


class Codes(NamedTuple):
    """An operand as unsigned integers [matrix, row of A or column of B, K], in whole instructions along K."""

    format: Format
    array: NDArray[Any]


def accumulate(
    rule: Rule, d: NDArray[Any], a_side: list[Codes], b_side: list[Codes], pairs: NDArray[np.int64], threads: int
) -> None:
    """d[i] += A[pairs[i, 0]] B[pairs[i, 1]], where `d` is contiguous and holds `rule.accumulator`.

    A side is A or B, and then its scales or sparse indices if it has them.
    """
    count, rows, columns = d.shape
    products = a_side[0].array.shape[-1]
    side = _SMALL_SIDE if max(rows, columns) <= _SMALL_SIDE else _SIDE
    depth = max(_DEPTH, rule.products, 4 * rule.scale_block)  # scales fill whole words
    operands = [a_side[0], b_side[0], *a_side[1:], *b_side[1:]]
    kinds = tuple((each.format, depth * each.array.shape[-1] // products) for each in operands)
    chunks = -(-products // depth)
    padded_rows = sum(len(each.array) * -(-each.array.shape[1] // side) * side for each in operands)
    if padded_rows * chunks * depth > _MOST_PACKED and (chunks > 1 or count > 1):
        for half in _halves(d, (a_side, b_side), pairs, chunks // 2 * depth):
            accumulate(rule, *half, threads)
        return
    native = jit.native(_routine(rule, side, kinds))
    packed = [_packed(each.array, side, chunks * length) for each, (_, length) in zip(operands, kinds, strict=True)]
    addresses = [array.ctypes.data for array in (d, pairs, *packed)] + [0] * (4 - len(packed))
    tiles = count * -(-rows // side) * -(-columns // side)
    threads = max(1, min(threads, tiles, d.size * products // _PRODUCTS_PER_THREAD))
    share = max(
        1, min(_PRODUCTS_PER_CALL // (side * side * products), tiles // (4 * threads) if threads > 1 else tiles)
    )

    def run(first: int) -> None:
        native(first, min(first + share, tiles), rows, columns, products, *addresses)

    if threads == 1:
        for first in range(0, tiles, share):
            run(first)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run, range(0, tiles, share)))


def _halves(
    d: NDArray[Any], sides: tuple[list[Codes], list[Codes]], pairs: NDArray[np.int64], first_products: int
) -> Iterator[tuple[NDArray[Any], list[Codes], list[Codes], NDArray[np.int64]]]:
    """Two smaller problems to do in turn: cut along K after `first_products`, or if that is 0, between matrices."""
    products = sides[0][0].array.shape[-1]
    for half in range(2):
        if first_products:
            a_side, b_side = (
                [
                    Codes(format, np.split(array, [first_products * array.shape[-1] // products], -1)[half])
                    for format, array in side
                ]
                for side in sides
            )
            yield d, a_side, b_side, pairs
        else:
            own = np.array_split(pairs.reshape(-1, 2), 2)[half]
            first, last = own.min(0), own.max(0)
            a_side, b_side = (
                [Codes(format, array[first[index] : last[index] + 1]) for format, array in side]
                for index, side in enumerate(sides)
            )
            yield np.array_split(d, 2)[half], a_side, b_side, own - first


def _packed(codes: NDArray[Any], side: int, length: int) -> NDArray[np.uint32]:
    """[matrix, tile, word, row in the tile]: like registers, with neighbouring codes along K in one word."""
    count, rows, used = codes.shape
    tiles, words = -(-rows // side), -(-length * codes.itemsize // 4)
    if codes.itemsize < 4 and codes.strides[-1] > codes.strides[-2]:
        # Moving whole lines is several times quicker than NumPy's copy into a transpose.
        together = 4 // codes.itemsize
        lines = np.zeros((count, words, tiles * side, together), codes.dtype)
        for place in range(together):
            part = codes[..., place::together].transpose(0, 2, 1)
            lines[:, : part.shape[1], :rows, place] = part
        return lines.view(np.uint32).reshape(count, words, tiles, side).transpose(0, 2, 1, 3).copy()
    if (rows, used * codes.itemsize) != (tiles * side, 4 * words) or codes.strides[-1] != codes.itemsize != 4:
        padded = np.zeros((count, tiles * side, 4 * words // codes.itemsize), codes.dtype)
        padded[:, :rows, :used] = codes
        codes = padded
    return codes.view(np.uint32).reshape(count, tiles, side, words).transpose(0, 1, 3, 2).copy()


def _source(format: Format, length: int, side: int, lanes: int) -> Source:
    width = 8 * format.code_dtype.itemsize
    places = tuple((k * width // 32 * side * 4, k * width % 32) for k in range(length))
    return Source(format, width, tuple(range(0, side * 4, lanes * 4)), places, side * 4)


@cache
def _routine(rule: Rule, side: int, kinds: tuple[tuple[Format, int], ...]) -> Function:
    size = rule.accumulator.size
    grid = Grid(tuple(range(0, side * side * size, side * size)), tuple(range(0, side * size, rule.lanes * size)), side)
    tile = Tile(rule, grid, *(_source(format, length, side, rule.lanes) for format, length in kinds))
    parameters = [i64] * 5 + [ptr] * 6
    tiles = define("tiles", None, parameters, partial(_tiles, tile))

    def body(*arguments: Value) -> None:
        with default_float_mode():
            invoke(tiles, *arguments)

    return define("matmul", None, parameters, body)


def _tiles(
    tile: Tile, first: Value, stop: Value, rows: Value, columns: Value, products: Value, d: Value, pairs: Value,
    *operands: Value,
) -> None:  # fmt: skip
    side, size, depth = tile.grid.block_columns, tile.rule.accumulator.size, len(tile.a.places)
    down, across, chunks = (
        (rows + (side - 1)) // side,
        (columns + (side - 1)) // side,
        (products + (depth - 1)) // depth,
    )
    sources = tile.a, tile.b, tile.a_extra, tile.b_extra
    accumulators = allocate(side * side * size)
    with for_range(first, stop) as number:
        matrix, top, left = number // (down * across), number // across % down, number % across
        height, width = minimum(rows - top * side, side), minimum(columns - left * side, side)
        corner = d + ((matrix * rows + top * side) * columns + left * side) * size
        fill_bytes(accumulators, 0, side * side * size)
        with for_range(0, height) as row:
            copy_bytes(accumulators + row * (side * size), corner + row * columns * size, width * size)
        a_tile, b_tile = (
            (pairs + matrix * 16).load(i64) * down + top,
            (pairs + matrix * 16 + 8).load(i64) * across + left,
        )
        with for_range(0, chunks) as chunk:
            a, b, a_extra, b_extra = (
                words + (index * chunks + chunk) * _chunk_size(source) if source else const(ptr, 0)
                for words, source, index in zip(operands, sources, [a_tile, b_tile] * 2, strict=True)
            )
            strips = (width + (tile.rule.lanes - 1)) // tile.rule.lanes
            extent = Extent(height, strips, minimum(products - chunk * depth, depth))
            Product(tile, a, b, a_extra, b_extra, extent).add_to(accumulators)
        with for_range(0, height) as row:
            copy_bytes(corner + row * columns * size, accumulators + row * (side * size), width * size)


def _chunk_size(source: Source) -> int:
    return len(source.places) * source.width // 32 * source.next_word
