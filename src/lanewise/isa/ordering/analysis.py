"""Missing waits and wait states on every path through a kernel, without running it."""

import heapq
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from lanewise.codeobject import CodeObject, Kernel
from lanewise.isa.effects import Effects
from lanewise.isa.ordering.findings import Finding
from lanewise.isa.ordering.flow import Code, Flow, Step
from lanewise.isa.ordering.hazards import Hazards
from lanewise.isa.ordering.waits import Waits, is_flat
from lanewise.targets import Target

KINDS = ("wait", "hazard")


class Tracker(Protocol):
    """Each item that a tracker carries starts with an instruction's address, and is independent of the others."""

    kind: str

    def scan(
        self, carried: Iterable[Any], steps: Sequence[Step], opens: bool, findings: list[Finding]
    ) -> list[Any]: ...

    def jump(self, carried: list[Any], step: Step) -> list[Any]: ...


def trackers(kinds: Iterable[str], target: Target, effects: Mapping[int, Effects]) -> list[Tracker]:
    return [tracker(target, effects) for tracker in (Waits, Hazards) if tracker.kind in kinds]


def code_of(code: CodeObject, kernel: Kernel, image: bytes | bytearray | memoryview) -> Code:
    entries = {each.entry for each in code.kernels.values()}
    return Code(
        image,
        code.target,
        kernel.descriptor.wave_size,
        tuple(
            range(segment.address, segment.address + segment.size) for segment in code.segments if segment.executable
        ),
        tuple({symbol.address for symbol in code.functions.values()} - entries),
    )


def _propagate(flow: Flow, tracker: Tracker, findings: list[Finding]) -> None:
    """Each block is scanned once in full, and again only for what has newly arrived at it."""
    arrived: dict[int, list[Hashable]] = {pc: [] for pc in flow.blocks}
    seen: dict[int, set[Hashable]] = {}
    unscanned, queue = set(flow.blocks), sorted(flow.blocks)
    while queue:
        pc = heapq.heappop(queue)
        steps, successors = flow.blocks[pc]
        leaving = tracker.scan(arrived.pop(pc), steps, pc in unscanned, findings)
        unscanned.discard(pc)
        for successor in successors if leaving else ():
            last, effects = steps[-1]
            falls_through = successor == last + effects.instruction.size
            known = seen.setdefault(successor, set())
            new = [
                item for item in (leaving if falls_through else tracker.jump(leaving, steps[-1])) if item not in known
            ]
            if new:
                known.update(new)
                if successor not in arrived:
                    heapq.heappush(queue, successor)
                arrived.setdefault(successor, []).extend(new)


def possible_findings(flow: Flow, kinds: Iterable[str] = KINDS) -> list[Finding]:
    """All that some path leads to, whether or not a wave can take that path."""
    findings: list[Finding] = []
    for tracker in trackers(kinds, flow.code.target, flow.effects):
        _propagate(flow, tracker, findings)
    return findings


def distinct_findings(flow: Flow, kinds: Iterable[str] = KINDS) -> list[Finding]:
    """In the order of the code, without those that mending an earlier one would mend too."""
    findings = possible_findings(flow, kinds)
    # A flat load needs only the counter of the memory that it reaches, and which that is shows only when it runs.
    queues = Counter(
        (first, second) for first, second, _ in {(f.first, f.second, f.queue) for f in findings if f.kind == "wait"}
    )
    distinct: dict[Hashable, Finding] = {}
    covered = set()
    for finding in sorted(findings, key=lambda finding: (finding.second, -finding.severity)):
        kind, first, second = finding[:3]
        if kind == "wait" and is_flat(flow.effects[first]) and queues[first, second] < 2:
            continue
        if (first, finding.queue) not in covered:
            covered.add((first, finding.queue))
            distinct.setdefault((second, finding.queue), finding)
    return list(distinct.values())
