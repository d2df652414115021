"""Fold a graph's nodes into nested groups, each of which is few enough boxes to draw and to read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fbmodel.inspection.view.provenance import Scope

MOST_BOXES = 80
_PART_BOXES = 40
# Beside boxes that stand out, so many operators in a row are plumbing, such as the making of a mask.
_FOLDED_RUN = 10

Path = tuple[Scope, ...]


class Group(NamedTuple):
    """A member is a node's position, or the complement of a group's. One without a name is a run of nodes."""

    name: str
    kind: str
    members: tuple[int, ...]


@dataclass
class _Branch:
    scope: Scope
    members: list["int | _Branch"] = field(default_factory=list)
    children: dict[Scope, "_Branch"] = field(default_factory=dict)


def grouped(
    paths: Sequence[Path | None],
    inputs: Sequence[Sequence[int]],
    outputs: Sequence[Sequence[int]],
    stand_out: Sequence[bool],
) -> list[Group]:
    """From each node's scopes, its values, and whether it stands out. The last group is the whole graph."""
    root = _Branch(Scope(""))
    for number, path in enumerate(_with_homes(paths, inputs, outputs) if any(paths) else [()] * len(paths)):
        branch = root
        for scope in path:
            if scope not in branch.children:
                branch.members.append(branch.children.setdefault(scope, _Branch(scope)))
            branch = branch.children[scope]
        branch.members.append(number)
    groups: list[Group] = []

    def added(scope: Scope, members: Sequence[int]) -> int:
        groups.append(Group(*scope, tuple(members)))
        return ~(len(groups) - 1)

    def folded(branch: _Branch) -> int:
        scope = branch.scope
        while len(branch.members) == 1 and isinstance(only := branch.members[0], _Branch):
            branch, scope = (
                only,
                Scope(".".join(filter(None, (scope.name, only.scope.name))), only.scope.kind),
            )
        members = [member if isinstance(member, int) else folded(member) for member in branch.members]
        runs = [
            (is_plain, list(run))
            for is_plain, run in itertools.groupby(members, lambda m: m >= 0 and not stand_out[m])
        ]
        if len(runs) > 1:
            members = []
            for is_plain, run in runs:
                members += [added(Scope(""), few(run))] if is_plain and len(run) >= _FOLDED_RUN else run
        return added(scope, few(members))

    def few(members: list[int]) -> list[int]:
        while len(members) > MOST_BOXES:
            step = -(-len(members) // -(-len(members) // _PART_BOXES))
            members = [added(Scope(""), members[at : at + step]) for at in range(0, len(members), step)]
        return members

    folded(root)
    return groups


def _with_homes(
    paths: Sequence[Path | None], inputs: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]
) -> list[Path]:
    """A node that an optimizer made has no scope. It goes with its readers, if its sources lie there too."""
    homes, readers = [path or () for path in paths], dict[int, Path]()
    for number in reversed(range(len(paths))):
        if paths[number] is None and (read_in := [readers[v] for v in outputs[number] if v in readers]):
            homes[number] = _shared(read_in)
        for value in inputs[number]:
            if value >= 0:
                readers[value] = _shared([readers.get(value, homes[number]), homes[number]])
    makers: dict[int, Path] = {}
    for number, home in enumerate(homes):
        if paths[number] is None:
            homes[number] = _shared([home, *(makers[v] for v in inputs[number] if v in makers)])
        makers |= {value: homes[number] for value in outputs[number] if value >= 0}
    return homes


def _shared(paths: Sequence[Path]) -> Path:
    alike = itertools.takewhile(lambda scopes: len(set(scopes)) == 1, zip(*paths, strict=False))
    return tuple(scopes[0] for scopes in alike)
