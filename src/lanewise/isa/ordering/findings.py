"""A pair of instructions that are not kept apart as they must be, and how to say so."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from lanewise.isa.counters import Queue, wait_text
from lanewise.isa.effects import registers_text
from lanewise.targets import Target

_LONGEST_NOP = 8  # wait states


class Finding(NamedTuple):
    kind: Literal["wait", "hazard"]
    first: int  # the addresses of the two instructions
    second: int
    registers: int  # that they share
    overwrites: bool  # the second writes those registers, and does not read them
    queue: Queue | None = None  # for a wait: the load's queue, and the count that would cover it
    allowed: int = 0
    rule: str = ""  # for a hazard: the rule, the wait states that it asks for, and how many of them are not there
    needed: int = 0
    missing: int = 0
    remedy: str = ""

    @property
    def severity(self) -> int:
        """Of findings at one instruction, mending the most severe mends the others of its kind."""
        return self.missing - self.allowed

    def fix(self, target: Target) -> str:
        """What to put before the second instruction."""
        if self.queue is not None:
            return f"`{wait_text(self.queue, self.allowed, target)}`"
        if self.remedy:
            return f"`{self.remedy}`"
        if target.major > 9:
            return "`v_nop`" + f" {self.missing} times" * (self.missing > 1)
        counts = (min(left, _LONGEST_NOP) for left in range(self.missing, 0, -_LONGEST_NOP))
        return " and ".join(f"`s_nop {count - 1}`" for count in counts)

    def lines(self, target: Target, describe: Callable[[int], str]) -> list[str]:
        """`describe` gives an instruction's text and place."""
        verb = "overwrites" if self.overwrites else "reads"
        action = f"{verb} {registers_text(self.registers, target)}" if self.registers else "comes"
        second, first, fix = describe(self.second), describe(self.first), f"put {self.fix(target)} before it"
        if self.kind == "wait":
            return [f"{second} {action} while a load into it is in flight", f"the load is {first}", fix]
        missing = "1 wait state is" if self.missing == 1 else f"{self.missing} wait states are"
        counted = "; only vector ALU instructions count" * (target.major > 9)
        return [
            f"{second} {action} too soon: {missing} missing",
            f"after {first}",
            f"{self.rule} needs {self.needed}{counted}",
            fix,
        ]
