"""Layout queries beside AMD's Matrix Instruction Calculator: python -m benchmarks.layouts --calculator PATH

PATH is matrix_calculator.py from github.com/ROCm/amd_matrix_instruction_calculator, which needs `tabulate`.
"""

import contextlib
import io
import runpy
import sys
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import click

import lanewise as lw
from benchmarks.timing import best_of, duration, print_table, process_time

SMALL, LARGE, SPARSE = "v_mfma_f32_16x16x16_f16", "v_mfma_f32_32x32x4_2b_f16", "v_smfmac_f32_32x32x32_fp8_fp8"

# What is asked, then the arguments of lanewise and of the calculator.
PROCESSES = [
    ("one element", f"layout {SMALL} A[3][6]", f"-i {SMALL} -A -g -I 3 -K 6"),
    ("one register", f"layout {SMALL} A -l 19 -r 1", f"-i {SMALL} -A -m -l 19 -r 1"),
    ("all of a 16×16 A", f"layout {SMALL} A", f"-i {SMALL} -A -R"),
    ("all of a 2×32×32 D", f"layout {LARGE} D", f"-i {LARGE} -D -R"),
    ("the same, by lane", f"layout {LARGE} D --by-lane", f"-i {LARGE} -D -M"),
    ("a sparse index, as CSV", f"layout {SPARSE} index --csv", f"-i {SPARSE} -k -R --csv"),
    ("info", f"info {SMALL}", f"-i {SMALL} -d"),
    ("list", "list", "-L"),
]
CALLS = [
    ("one element", lambda: lw.instruction("gfx942", SMALL).locate("A", 3, 6), f"-i {SMALL} -A -g -I 3 -K 6"),
    (
        "one element, with modifiers",
        lambda: lw.instruction("gfx942", LARGE).locate("A", 3, 2, cbsz=1, abid=1),
        f"-i {LARGE} -A -g -I 3 -K 2 --cbsz 1 --abid 1",
    ),
    ("one register", lambda: lw.instruction("gfx942", SMALL).elements("A", 19, 1), f"-i {SMALL} -A -m -l 19 -r 1"),
]


def call_main(main: Callable[[], int], arguments: list[str]) -> None:
    with patch.object(sys, "argv", ["calculator", *arguments]), contextlib.redirect_stdout(io.StringIO()):
        assert main() == 0


def beside(ours: float, theirs: float) -> list[str]:
    return [duration(theirs), f"{theirs / ours:,.1f}×"]


@click.command()
@click.option("--calculator", type=click.Path(exists=True, dir_okay=False), help="AMD's matrix_calculator.py.")
def main(calculator: str | None) -> None:
    rows = []
    for question, ours, theirs in PROCESSES:
        seconds = process_time(sys.executable, "-m", "lanewise", *ours.split(), "--target", "gfx942")
        rows.append([question, duration(seconds)])
        if calculator:
            rows[-1] += beside(seconds, process_time(sys.executable, calculator, "-a", "gfx942", *theirs.split()))
    print_table(["Whole process", "lanewise", *(["calculator", "speed-up"] if calculator else [])], rows)

    rows = []
    their_main = runpy.run_path(calculator)["parse_and_run"] if calculator else None
    for question, call, theirs in CALLS:
        seconds = best_of(call)
        rows.append([question, duration(seconds)])
        if calculator and their_main:
            arguments = ["-a", "gfx942", *theirs.split()]
            rows[-1] += beside(seconds, process_time(sys.executable, calculator, *arguments))
            rows[-1] += beside(seconds, best_of(partial(call_main, their_main, arguments)))
    peer = ["calculator", "speed-up", "calculator, already imported", "speed-up"] if calculator else []
    print_table(["From Python, with the instruction's lookup", "lanewise", *peer], rows)


if __name__ == "__main__":
    main()
