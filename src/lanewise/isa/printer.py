"""From `Instruction`s to LLVM's syntax."""

from collections.abc import Iterator

from lanewise.isa.instruction import Instruction, Kind
from lanewise.isa.syntax.constants import constant_text
from lanewise.isa.syntax.immediates import PRINTERS
from lanewise.isa.syntax.modifiers import modifier_text
from lanewise.isa.syntax.registers import register_text
from lanewise.isa.table import OP_SEL_BITS, Form, Immediate, Slot
from lanewise.targets import Target

_CONSTANTS = (Kind.INLINE, Kind.LITERAL, Kind.LITERAL64)


def format_instruction(instruction: Instruction, target: Target, wave_size: int) -> str:
    """The text of an instruction that was decoded for this target and wave size."""
    form = instruction.form
    assert form, "only a decoded instruction can be printed"
    operands = ", ".join(filter(None, _operand_texts(instruction, form, target)))
    modifiers = (modifier_text(modifier, instruction.fields, form, target) for modifier in form.modifiers)
    text = " ".join(filter(None, (form.name + form.suffix, operands, *modifiers)))
    return f"{text} :: {format_instruction(instruction.pair, target, wave_size)}" if instruction.pair else text


def _operand_texts(instruction: Instruction, form: Form, target: Target) -> Iterator[str]:
    for item in form.syntax:
        if isinstance(item, Slot):
            yield _operand_text(instruction, form, item, target)
        elif isinstance(item, Immediate):
            yield PRINTERS[item.style](instruction.fields[item.name], target)
        else:
            yield item


def _operand_text(instruction: Instruction, form: Form, slot: Slot, target: Target) -> str:
    operand, fields = instruction.operands[slot.role], instruction.fields
    is_constant = operand.kind in _CONSTANTS
    text = constant_text(operand, slot) if is_constant else register_text(operand, target)
    if slot.role not in OP_SEL_BITS:
        return text
    bit = 1 << OP_SEL_BITS[slot.role]
    if slot.half and operand.kind is Kind.VGPR:
        text += ".h" if fields.get("op_sel", 0) & bit else ".l"
    if fields.get("sext", 0) & bit:
        return f"sext({text})"
    is_absolute = fields.get("abs", 0) & bit
    if is_absolute:
        text = f"|{text}|"
    if fields.get("neg", 0) & bit and any(modifier.key == "neg" for modifier in form.modifiers):
        # -1 would be another constant, not 1 with its sign bit flipped.
        return f"neg({text})" if is_constant and not is_absolute else f"-{text}"
    return text
