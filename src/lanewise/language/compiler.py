"""From a Python function and its arguments' types to a code object."""

import inspect
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from lanewise import codeobject, llvm
from lanewise.errors import Error
from lanewise.host_memory import reporting_shortage
from lanewise.language.dtypes import DType, boolean, i32, i64
from lanewise.language.errors import CompileError, Place, describe, error_at, place_of
from lanewise.language.integers import Sum
from lanewise.language.memory import Memory
from lanewise.language.resources import Resources, read_resources
from lanewise.language.scalars import Index, Scalar
from lanewise.language.signature import ArrayType, Constant, Specialization
from lanewise.language.state import Snapshot, same_entries
from lanewise.language.trace import PAUSE, Host, Trace
from lanewise.language.views import View
from lanewise.llvm import Value, cache
from lanewise.targets import MAX_WORKGROUP_SIZE, Target

# Without these promises LLVM reserves registers and hidden arguments for features that the language lacks.
_UNUSED = (
    "dispatch-ptr dispatch-id queue-ptr heap-ptr hostcall-ptr default-queue completion-action multigrid-sync-arg "
    "lds-kernel-id flat-scratch-init workitem-id-y workitem-id-z"
)
_CURABLE_SPILLS = 48
_SCHEDULING_BARRIER = "\ncall void @llvm.amdgcn.sched.barrier(i32 0)"
_lock = threading.RLock()  # syntax trees are rewritten in place on first use


def _quoted(text: str) -> str:
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in os.fsencode(text))
    return f'"{"".join(escaped)}"'


def _cached(make: Callable[[], bytes], *inputs: str | bytes) -> bytes:
    key = "kernel-" + cache.digest(*inputs)
    if (made := cache.read(key)) is None:
        cache.write(key, made := make())
    return made


class _Build(NamedTuple):
    source_ir: str
    code: bytes
    resources: Resources


@dataclass(frozen=True, eq=False)
class Compiled:
    """A kernel for one target and one set of argument types. LLVM runs when `code` is first asked for."""

    name: str
    target: Target
    wave_size: int
    threads: int  # in a workgroup
    parameters: Mapping[str, Specialization]
    source_ir: str  # before optimisation
    grid: tuple[Host, ...] | None
    assertions: Sequence[tuple[Host, Place, str]]
    written: frozenset[str]
    surroundings: "Surroundings"

    def __repr__(self) -> str:
        return f"<kernel {self.name} compiled for {self.target}>"

    def _emit(self, text: str, output: Literal["object", "assembly", "ir"]) -> bytes:
        from llvmlite import __version__

        # LLVM 22 keeps no dual instruction apart from a WMMA, and doing without them is quicker than padding them.
        dual_issue = not (self.target.has("coexecution") and re.search(r"@llvm\.amdgcn\.s?wmma", text))
        features = f"+wavefrontsize{self.wave_size}" if len(self.target.wave_sizes) > 1 else ""
        if self.target.major == 9:  # widening an f16 once, for packed f32 FMAs, takes fewer instructions
            features = "-fma-mix-insts"

        def run_llvm() -> bytes:
            from lanewise.llvm.backend import emit_amdgpu

            try:
                return emit_amdgpu(text, self.target.name, features, output, dual_issue=dual_issue)
            except RuntimeError as error:
                if "dominate" not in str(error) and "undefined value" not in str(error):
                    raise
                raise CompileError(
                    f"kernel {self.name} uses a run-time value outside the branch, loop or compilation that made it; "
                    "hand values on in variables, and not through globals or caches"
                ) from error

        return _cached(run_llvm, __version__, f"{self.target} {features} {dual_issue} {output}", text)

    def _assembly(self, text: str) -> str:
        from lanewise.language.padding import padded

        assembly = self._emit(text, "assembly").decode()
        return padded(assembly) if self.target.has("coexecution") else assembly

    def _build(self, text: str) -> _Build:
        code = codeobject.link(self._emit(text, "object"))
        if self.target.has("coexecution"):
            from lanewise.language import padding

            mend = partial(padding.mended, code, partial(self._assembly, text))
            code = _cached(mend, padding.rules_text(), code)
        return _Build(text, code, read_resources(codeobject.read(code, self.target).kernel(self.name)))

    @cached_property
    def _best(self) -> _Build:
        """A free schedule hides latency best. If it spills a little, one that keeps our order may not."""
        builds = [self._build(self.source_ir)]
        if 0 < builds[0].resources.spilled_vgprs <= _CURABLE_SPILLS and PAUSE in self.source_ir:
            builds.append(self._build(self.source_ir.replace(f"\n{PAUSE}", _SCHEDULING_BARRIER)))
        return min(builds, key=lambda build: build.resources.spilled_vgprs)

    @property
    def code(self) -> bytes:
        """The linked code object, which `lw.Device.load` and the HIP runtime take."""
        return self._best.code

    @property
    def resources(self) -> Resources:
        return self._best.resources

    @property
    def assembly(self) -> str:
        return self._assembly(self._best.source_ir)

    @property
    def ir(self) -> str:
        """LLVM IR after optimisation."""
        return self._emit(self._best.source_ir, "ir").decode()

    def check_launch(self, arguments: Sequence[Any]) -> list[int] | None:
        """Checks the assertions about the code object's arguments, and gives the grid if the kernel states one."""
        try:
            for holds, place, message in self.assertions:
                if not holds(arguments):
                    shapes = ", ".join(str(each.shape) for each in arguments if getattr(each, "ndim", 0))
                    raise Error(f"{place}: {message} (the arrays have shapes {shapes}){place.quotation()}")
            return None if self.grid is None else [max(int(count(arguments)), 0) for count in self.grid]
        except (ZeroDivisionError, ValueError) as error:
            raise Error(f"the grid or an assertion of kernel {self.name} cannot be computed: {error}") from error


class Surroundings:
    """The globals, enclosing variables and constant arguments that a kernel was compiled with."""

    def __init__(self, readers: Iterable[Callable[[], dict[str, Any]]], constants: dict[str, Any]) -> None:
        self._values = [(read, read()) for read in readers]
        self._contents = Snapshot([constants, *(values for _, values in self._values)])

    @property
    def have_changed(self) -> bool:
        return not all(same_entries(read(), then) for read, then in self._values) or any(self._contents.changed())


class _Arguments:
    """Turns each parameter into what the kernel's body sees, and lists the code object's arguments."""

    def __init__(self) -> None:
        self.declarations: list[str] = []

    def _declare(self, name: str, type: llvm.Type) -> tuple[Value, Host]:
        value = Value(type, f"%{_quoted(name)}")
        self.declarations.append(str(value))
        return value, itemgetter(len(self.declarations) - 1)

    def _number(self, name: str, dtype: DType, bits: int = -1) -> Scalar:
        value, host = self._declare(name, dtype.type)
        return Scalar(dtype, Sum(value, dtype.wrap(bits), 0), host=host)

    def add(self, name: str, given: Specialization) -> Any:
        if isinstance(given, Constant):
            return given.value
        if given is boolean:
            return self._number(name, i32) != 0
        return self._number(name, given) if isinstance(given, DType) else self._view(name, given)

    def _view(self, name: str, array: ArrayType) -> View:
        pointer, _ = self._declare(name, llvm.pointer(1))
        shape: list[Index] = []
        for axis, size in enumerate(array.shape):
            bits = (1 << 31) - (array.multiple if array.strides[axis] == 1 else 1)
            shape.append(self._number(f"{name}.shape{axis}", i32, bits) if size is None else size)
        dtype, bits = (i32, (1 << 31) - array.multiple) if array.is_compact else (i64, -array.multiple)
        strides = [
            self._number(f"{name}.stride{axis}", dtype, bits) if stride is None else stride
            for axis, stride in enumerate(array.strides)
        ]
        size = array.dtype.itemsize
        memory = Memory(
            name, pointer, array.multiple * size, is_compact=array.is_compact, number=len(self.declarations)
        )
        return View(memory, array.dtype, 8 * size, tuple(shape), tuple(strides))


def _line_table(trace: Trace, home: Place) -> list[str]:
    files = {file: 10 + 2 * at for at, file in enumerate(dict.fromkeys([home.file, *(f for f, _ in trace.lines_seen)]))}
    lines = [
        "!llvm.dbg.cu = !{!0}",
        "!llvm.module.flags = !{!1, !2}",
        "!0 = distinct !DICompileUnit(language: DW_LANG_Python, file: !10, emissionKind: LineTablesOnly)",
        '!1 = !{i32 2, !"Debug Info Version", i32 3}',
        '!2 = !{i32 1, !"amdhsa_code_object_version", i32 500}',
        f"!3 = distinct !DISubprogram(name: {_quoted(trace.label)}, file: !10, line: {home.line}, scopeLine: "
        f"{home.line}, type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition, unit: !0)",
    ]
    for file, number in files.items():
        lines.append(f'!{number} = !DIFile(filename: {_quoted(file)}, directory: "")')
        lines.append(f"!{number + 1} = !DILexicalBlockFile(scope: !3, file: !{number}, discriminator: 0)")
    for (file, line), number in trace.lines_seen.items():
        lines.append(f"!{number} = !DILocation(line: {line}, scope: !{files[file] + 1})")
    return lines


def _module(trace: Trace, arguments: _Arguments, home: Place) -> str:
    attributes = [
        "nounwind",
        f'"amdgpu-flat-work-group-size"="{trace.threads},{trace.threads}"',
        '"uniform-work-group-size"="true"',
        *(f'"amdgpu-no-{feature}"' for feature in _UNUSED.split()),
    ]
    return "\n".join([
        'target datalayout = "A5"',
        *(f"{name} = internal addrspace(3) global [{size} x i8] poison, align 16" for name, size in trace.lds),
        f"define protected amdgpu_kernel void @{_quoted(trace.label)}({', '.join(arguments.declarations)}) "
        f"{' '.join(attributes)} !dbg !3 !reqd_work_group_size !{{i32 {trace.threads}, i32 1, i32 1}} {{",
        "entry.0:",
        *trace.allocations,
        *trace.lines,
        "}",
        *trace.declarations,
        *_line_table(trace, home),
    ])  # fmt: skip


@reporting_shortage("compiling")
def compile_kernel(
    function: Callable[..., Any],
    parameters: Mapping[str, Specialization],
    target: Target,
    wave: int | None = None,
    threads: int | None = None,
) -> Compiled:
    """`function` is one that `kl.function` has marked. `threads` fixes the size of a workgroup."""
    if wave not in (None, *target.wave_sizes):
        raise Error(f"{target} has waves of {' or '.join(map(str, target.wave_sizes))} lanes, not {wave!r}")
    if threads is not None and not 1 <= threads <= MAX_WORKGROUP_SIZE:
        raise Error(f"a workgroup has 1 to {MAX_WORKGROUP_SIZE} threads, not {threads}")
    code = inspect.unwrap(function).__code__
    home = Place(code.co_filename, code.co_firstlineno)
    name = function.__name__ if function.__name__.isidentifier() else "kernel"
    trace, arguments = Trace(name, target, wave or target.wave_size, threads, home), _Arguments()
    with _lock, trace.building():
        values = {key: arguments.add(key, given) for key, given in parameters.items()}
        bound = inspect.BoundArguments(inspect.signature(function), values)
        try:
            result = function(*bound.args, **bound.kwargs)
        except (CompileError, MemoryError):
            raise
        except Exception as error:
            # Only a function whose source cannot be found runs as plain Python, and so gets here.
            message = f"{describe(error)} (run-time loops and branches need {name} to be a `def` in a file or notebook)"
            raise error_at(place_of(error) or home, message) from error
        if result is not None:
            raise error_at(home, "a kernel cannot return or yield a value; store it in an array")
    trace.check_divergence()
    constants = {name: given.value for name, given in parameters.items() if isinstance(given, Constant)}
    return Compiled(
        name, target, trace.wave_size, trace.threads, dict(parameters), _module(trace, arguments, home),
        trace.grid, trace.assertions, frozenset(trace.written), Surroundings(trace.outer_values.values(), constants),
    )  # fmt: skip
