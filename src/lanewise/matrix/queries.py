"""Finding instructions by name, formats and sizes, and saying what exists when nothing fits."""

from functools import cache
from typing import Any, NamedTuple

from lanewise.errors import Error
from lanewise.formats import F16, FNUZ_TWINS, FORMATS, XF32, Format, find_format
from lanewise.matrix.catalogue import Entry, entries
from lanewise.matrix.model import MatrixInstruction
from lanewise.targets import TARGETS, Target, find_target

_NEIGHBOURS_SHOWN = 8


class _Query(NamedTuple):
    """None matches anything."""

    a: Format | None
    b: Format | None
    c: Format | None
    d: Format | None
    m: int | None
    n: int | None
    k: int | None
    blocks: int | None
    sparse: bool | None
    scaled: bool | None
    scale_block: int | None

    def misses(self, inst: MatrixInstruction) -> list[str]:
        return [
            name
            for name, wanted in zip(self._fields, self, strict=True)
            if wanted is not None and wanted != getattr(inst, name)
        ]

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items() if value is not None)


def instructions(
    target: str | Target | None = None,
    *,
    a: object = None,
    b: object = None,
    c: object = None,
    d: object = None,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    blocks: int | None = None,
    sparse: bool | None = None,
    scaled: bool | None = None,
    scale_block: int | None = None,
    wave: int | None = None,
) -> list[MatrixInstruction]:
    """The matrix instructions of a target, or of all eight, that pass every filter given.

    Formats are names or dtypes. An instruction that takes several formats comes once, set to those asked for.
    """
    if target is None:
        chips = [chip for chip in TARGETS if wave is None or wave in chip.wave_sizes]
    else:
        chips = [find_target(target)]
    return [
        inst
        for chip in chips
        for inst in _matches(chip, wave, _query(chip, (a, b, c, d), (m, n, k, blocks, sparse, scaled, scale_block)))
    ]


def instruction(
    target: str | Target,
    name: str | None = None,
    *,
    a: object = None,
    b: object = None,
    c: object = None,
    d: object = None,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    blocks: int | None = None,
    sparse: bool | None = None,
    scaled: bool | None = None,
    scale_block: int | None = None,
    wave: int | None = None,
    **modifiers: Any,
) -> MatrixInstruction:
    """One instruction, by name or by formats and sizes, or an error that lists the legal ones.

    What is left out defaults to a dense, unscaled 16x16 instruction with the widest result and the longest K, and with
    B in A's format. Further keywords are modifiers.
    """
    chip = find_target(target)
    if name is None and sparse is None:
        sparse = False
    given = (a, b, c, d)
    query = _query(chip, given, (m, n, k, blocks, sparse, scaled, scale_block))
    if name is not None:
        inst = _bind(chip, _wave(chip, wave), _entry(chip, str(name)), query.a, query.b)
        if missed := query.misses(inst):
            raise Error(_mismatch(inst, query, missed))
    elif found := _matches(chip, wave, query):
        inst = min(found, key=_preference)
    else:
        raise Error(_nothing_fits(chip, wave, query, given))
    result = inst.modified(**modifiers)
    if result is not inst and query.misses(result):
        raise Error(f"the modifiers select {result.a} × {result.b} in {inst}, which contradicts {query}")
    return result


def _query(chip: Target, formats: tuple[object, ...], sizes: tuple[Any, ...]) -> _Query:
    for name, size in zip(_Query._fields[len(formats) :], sizes, strict=True):
        if size is not None and not hasattr(size, "__index__"):
            raise Error(f"{name} is {size!r}; give {'True or False' if name in ('sparse', 'scaled') else 'an integer'}")
    return _Query._make([*(None if each is None else find_format(each, chip) for each in formats), *sizes])


def _wave(chip: Target, wave: int | None) -> int:
    if wave is not None and wave not in chip.wave_sizes:
        raise Error(f"{chip} has waves of {' or '.join(map(str, chip.wave_sizes))} lanes, not {wave!r}")
    return int(wave or chip.wave_size)


@cache
def _bind(chip: Target, wave: int, entry: Entry, a: Format | None, b: Format | None) -> MatrixInstruction:
    """The entry with the formats nearest to those asked for. A format left out follows the other."""

    def nearest(choices: tuple[Format, ...], *wishes: Format | None) -> Format:
        return next((wish for wish in wishes if wish and wish in choices), choices[0])

    return MatrixInstruction(
        chip, entry.name, wave, nearest(entry.inputs.a, a, b), nearest(entry.inputs.b, b, a), entry
    )


def _candidates(chip: Target, wave: int | None, query: _Query) -> list[MatrixInstruction]:
    return [_bind(chip, _wave(chip, wave), entry, query.a, query.b) for entry in entries(chip.generation)]


def _matches(chip: Target, wave: int | None, query: _Query) -> list[MatrixInstruction]:
    return [inst for inst in _candidates(chip, wave, query) if not query.misses(inst)]


def _preference(inst: MatrixInstruction) -> tuple[int, ...]:
    return (
        inst.sparse,
        inst.a is not inst.b,
        inst.a is not F16,
        inst.scaled,
        inst.blocks,
        inst.d.bits < 32,
        inst.c is not inst.d,
        inst.m != 16,
        inst.mixed,
        -inst.k,
    )


def _spelling(name: str) -> str:
    """What a mnemonic has in common with its aliases, its intrinsic and its clang builtin."""
    stem = name.strip().lower().removeprefix("v_").removeprefix("llvm.amdgcn.").removeprefix("__builtin_amdgcn_")
    return stem.removesuffix("_e64").replace("_", "").replace(".", "")


@cache
def _by_spelling(generation: str) -> dict[str, Entry]:
    known = entries(generation)
    return {_spelling(entry.intrinsic): entry for entry in known} | {_spelling(entry.name): entry for entry in known}


def targets_with(name: str) -> list[Target]:
    """Those of the eight targets that have an instruction of this name."""
    return [chip for chip in TARGETS if _spelling(name) in _by_spelling(chip.generation)]


def _entry(chip: Target, name: str) -> Entry:
    if entry := _by_spelling(chip.generation).get(_spelling(name)):
        return entry
    raise unknown_name(chip, name)


def unknown_name(chip: Target | None, name: str) -> Error:
    from difflib import get_close_matches

    message = f"{chip} has no matrix instruction {name!r}" if chip else f"no target has a matrix instruction {name!r}"
    if others := targets_with(name):
        message += f"; it exists on {', '.join(map(str, others))}"
    names = {entry.name for each in ([chip] if chip else TARGETS) for entry in entries(each.generation)}
    if near := get_close_matches(str(name).strip().lower()[:100], sorted(names), cutoff=0.5):
        return Error(f"{message}. The nearest names are {', '.join(near)}")
    return Error(f"{message}. `lanewise list` and lw.instructions show them all")


def _mismatch(inst: MatrixInstruction, query: _Query, missed: list[str]) -> str:
    def legal(name: str) -> str:
        return " or ".join(map(str, getattr(inst, f"{name}_formats", [getattr(inst, name)])))

    faults = "; ".join(f"{name}={legal(name)}, not {getattr(query, name)}" for name in missed)
    return " ".join([f"{inst} has {faults}.", *_advice(inst.target, query)])


def _advice(chip: Target, query: _Query) -> list[str]:
    """The way out, for formats that look like ones that the target has."""
    has = {each for entry in entries(chip.generation) for each in entry.inputs.a}
    twins = FNUZ_TWINS | {fnuz: ocp for ocp, fnuz in FNUZ_TWINS.items()}
    advice = []
    for wanted in dict.fromkeys(each for each in (query.a, query.b) if each and each not in has):
        if wanted in twins and (twin := twins[wanted]) in has:
            advice.append(
                f"{chip} reads 8-bit floats as {twin.description}, whose codes mean other values than those of "
                f"{wanted.description}: convert with .astype(ml_dtypes.{twin.dtype_name})."
            )
        elif wanted is XF32:
            advice.append(f"{chip} has no xf32 (TF32): use f32, or split each value into two bf16 values.")
    return advice


def _nothing_fits(chip: Target, wave: int | None, query: _Query, given: tuple[object, ...]) -> str:
    def distance(inst: MatrixInstruction) -> tuple[int, ...]:
        missed = query.misses(inst)
        wanted = query.a or query.b or inst.a
        unlike = (wanted.is_float != inst.a.is_float, abs(wanted.bits - inst.a.bits))
        return sum(name in ("a", "b") for name in missed), *unlike, "sparse" in missed, len(missed), *_preference(inst)

    ranked = sorted(_candidates(chip, wave, query), key=distance)
    nearest = [inst for inst in ranked if distance(inst)[0] == distance(ranked[0])[0]][:_NEIGHBOURS_SHOWN]
    lines = [f"{chip} has no matrix instruction with {query}.".replace(", sparse=False", ""), *_advice(chip, query)]
    if distance(ranked[0])[0]:
        formats = [each for each in FORMATS if any(each in inst.a_formats for inst in ranked)]
        lines.append(f"Its input formats are {', '.join(map(str, formats))}.")
    lines.append("The nearest legal ones are:")
    for inst in nearest:
        extras = (f", blocks={inst.blocks}" if inst.blocks > 1 else "") + (", sparse=True" if inst.sparse else "")
        lines.append(f"  {inst.name}: a={inst.a}, b={inst.b}, d={inst.d}, m={inst.m}, n={inst.n}, k={inst.k}{extras}")
    others = [each.name for each in TARGETS if _matches(each, None, _query(each, given, query[len(given) :]))]
    lines.append(f"Targets that have it: {', '.join(others)}." if others else "No target has it.")
    return "\n".join(lines)
