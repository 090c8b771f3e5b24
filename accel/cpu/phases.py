"""Orders kernels into phases, which threads finish together, and strands that they share out.

A strand's kernels run one after another on each block of rows, so a block's intermediate results
stay in the cache. A kernel that reads across another's blocks starts a later phase.
"""

from collections import defaultdict
from typing import NamedTuple

from rollcast.accel.cpu.rows import BlockCall, RowAnalysis, Rows
from rollcast.accel.graph.fusion import Kernel, Plan, overlap
from rollcast.accel.graph.ir import View


class Strand(NamedTuple):
    kernels: list[Kernel]
    blocks: int


def split_into_phases(plan: Plan, analysis: RowAnalysis) -> list[list[Strand]]:
    def cut(kernel: Kernel) -> Rows | None:
        rows = analysis.of_kernel(kernel)
        return rows if analysis.blocks(rows) > 1 else None

    def is_read_in_step(old: View, reader: Kernel, writer: Kernel) -> bool:
        """Return whether each block reads only the old values that the same block overwrites."""
        home = plan.homes.get(writer.target.node)
        if not home or reader.call or old.span[0] < home.span[0] or old.span[1] > home.span[1]:
            return False
        new = old._replace(node=writer.target.node, offset=old.offset - home.offset)
        return analysis.along(new) == cut(reader) and analysis.along(writer.target) == cut(writer)

    def is_local(first: Kernel, then: Kernel) -> bool:
        if not cut(first) or not cut(then):
            return cut(first) == cut(then)
        written = plan.homes.get(then.target.node, then.target)
        old = [view for view in first.loads if overlap(view, written)]
        uncut = then.loads[then.call.cut_arguments :] if isinstance(then.call, BlockCall) else []
        if any(view.node is first.target.node for view in uncut):
            return False
        if not all(is_read_in_step(view, first, then) for view in old):
            return False
        shared = [view for view in (*then.loads, then.target) if view.node is first.target.node]
        is_aligned = all(analysis.along(view) == cut(then) for view in shared)
        return bool(shared) and is_aligned and analysis.along(first.target) == cut(first)

    phase_of: dict[Kernel, int] = {}
    leader: dict[Kernel, Kernel] = {}

    def leader_of(kernel: Kernel) -> Kernel:
        while leader[kernel] is not kernel:
            leader[kernel] = leader[leader[kernel]]
            kernel = leader[kernel]
        return kernel

    for kernel in plan.kernels:
        needs = plan.needs[kernel]
        rows = cut(kernel)
        # A batch waits for the first phase's small work, which would later cut its strand in two.
        earliest = [int(bool(rows and rows.is_batch))]
        phase_of[kernel] = max(earliest + [phase_of[x] + (not is_local(x, kernel)) for x in needs])
        leader[kernel] = kernel
        for other in needs:
            if phase_of[other] == phase_of[kernel]:
                leader[leader_of(other)] = kernel
    phases: defaultdict[int, dict[Kernel, Strand]] = defaultdict(dict)
    for kernel in plan.kernels:
        strand = Strand([], analysis.blocks(cut(kernel)))
        phases[phase_of[kernel]].setdefault(leader_of(kernel), strand).kernels.append(kernel)
    return [list(phases[number].values()) for number in sorted(phases)]
