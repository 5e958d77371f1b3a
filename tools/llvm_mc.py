"""Many small questions to `llvm-mc-22` in one run, each with its own answer."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from lanewise.targets import Target

Question = TypeVar("Question")
Answer = TypeVar("Answer")

_SEPARATOR = "[0x55 0x55 0x80 0xbf]\n"
_SEPARATOR_TEXT = "\ts_nop 0x5555\n"
_BATCH = 20_000


class _CrashError(Exception):
    pass


@dataclass(frozen=True)
class LlvmMc:
    target: Target
    wave_size: int

    def assemble(self, lines: Sequence[str]) -> list[bytes | str]:
        """Each line's bytes, or its error message."""
        return _ask(self._assemble, lines, "llvm-mc crashed")

    def disassemble(self, codes: Sequence[bytes]) -> list[str]:
        """The first instruction of each string of bytes, or "" if there is none."""
        return _ask(self._disassemble, codes, "")

    def _assemble(self, lines: Sequence[str]) -> list[bytes | str]:
        # A line can get both an error and an encoding, so a marker follows each.
        output, messages = self._run("--show-encoding", "".join(f"{line}\n.byte 7\n" for line in lines))
        errors = dict(reversed(re.findall(r"^<stdin>:(\d+):\d+: error: (.*)", messages, re.MULTILINE)))
        blocks = output.split("\t.byte\t7\n")[:-1]
        if len(blocks) != len(lines):
            raise _CrashError
        return [errors.get(str(2 * number + 1)) or _encoding(block) for number, block in enumerate(blocks)]

    def _disassemble(self, codes: Sequence[bytes]) -> list[str]:
        source = "".join(f"[0x{code.hex(' ').replace(' ', ' 0x')}]\n{_SEPARATOR}" for code in codes)
        blocks = self._run("--disassemble", source)[0].split(_SEPARATOR_TEXT)[:-1]
        if len(blocks) != len(codes):
            raise _CrashError
        return [block.partition("\n")[0].partition(";")[0].strip() for block in blocks]

    def _run(self, action: str, source: str) -> tuple[str, str]:
        command = ["llvm-mc-22", "--triple=amdgcn-amd-amdhsa", f"--mcpu={self.target}", action]
        if self.target.major > 9:
            command.append(f"--mattr=+real-true16,+wavefrontsize{self.wave_size}")
        environment = {"PATH": os.environ["PATH"], "LLVM_DISABLE_SYMBOLIZATION": "1"}
        # llvm-mc writes its messages a character at a time, which is slow on a pipe.
        with tempfile.TemporaryFile() as log:
            messages = log if action == "--show-encoding" else subprocess.DEVNULL
            result = subprocess.run(
                command, input=source.encode(), stdout=subprocess.PIPE, stderr=messages, env=environment
            )
            if result.returncode not in (0, 1):
                raise _CrashError
            log.seek(0)
            return result.stdout.decode(errors="replace"), log.read().decode(errors="replace")


def _ask(
    run: Callable[[Sequence[Question]], list[Answer]], questions: Sequence[Question], crashed: Answer
) -> list[Answer]:
    """Some inputs crash llvm-mc, so a batch that fails is halved until they stand alone."""
    if len(questions) <= _BATCH:
        try:
            return run(questions) if questions else []
        except _CrashError:
            if len(questions) == 1:
                return [crashed]
    middle = len(questions) // 2
    return _ask(run, questions[:middle], crashed) + _ask(run, questions[middle:], crashed)


def _encoding(block: str) -> bytes | str:
    found = re.search(r"; encoding: \[([0-9a-fx,]*)\]", block)
    return bytes.fromhex(found[1].replace("0x", "").replace(",", "")) if found else "no encoding"
