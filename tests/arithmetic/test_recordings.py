"""Results recorded on real GPUs, through the emulator's routine and through lw.matmul."""

from collections import defaultdict

import numpy as np
import pytest

import lanewise as lw
from tests.arithmetic.support import bits, execute
from tests.support import reference_json

RECORDINGS = defaultdict(list)
for row in reference_json("arithmetic/vectors.json.gz")["vectors"]:
    if not row["instruction"].startswith("v_dot"):
        RECORDINGS[row["target"], row["instruction"]].append(row)


def instruction_of(row):
    return lw.instruction(
        row["target"], row["instruction"], a=row["a_type"], b=row["b_type"], wave=row.get("wave"),
        clamp=int(row.get("clamp", False)),
    )  # fmt: skip


def filled(inst, operand, codes):
    """An operand whose every row (for B, every column) is `codes`."""
    codes = np.array(codes, inst.format(operand).code_dtype)
    return np.broadcast_to(codes[:, None] if operand == "B" else codes, (inst.blocks, *inst.stored_shape(operand)))


def test_no_recording_is_left_out():
    assert sum(map(len, RECORDINGS.values())) == 572 - 260  # the rest are dot instructions


@pytest.mark.parametrize(("target", "name"), RECORDINGS)
def test_the_emulator_matches(target, name):
    for row in RECORDINGS[target, name]:
        inst = instruction_of(row)
        codes = {**row, "A": row["a"], "B": row.get("b_dense", row["b"]), "C": row["c"], "D": row["c"]}
        registers = {operand: inst.pack(operand, filled(inst, operand, codes[operand])) for operand in inst.operands}
        d = inst.unpack("D", execute(inst, registers, fp16_ovfl=row.get("fp16_ovfl", False)))
        assert set(bits(d).flat) == {row["d"]}, row


@pytest.mark.parametrize(("target", "name"), [key for key, rows in RECORDINGS.items() if "index" not in rows[0]])
def test_matmul_matches(target, name):
    for row in RECORDINGS[target, name]:
        inst = instruction_of(row)
        a, b, c = (np.array(row[x], inst.format(x).code_dtype).view(inst.format(x).dtype) for x in "abc")
        scales = {key: np.uint8(row[key]) for key in ("scale_a", "scale_b") if key in row}
        assert (
            bits(lw.matmul(a, b, c, instruction=inst, fp16_ovfl=row.get("fp16_ovfl", False), **scales)) == row["d"]
        ), row
