"""Fold a graph's nodes into nested groups, each of which is few enough boxes to draw and to read."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fbmodel.inspection.view.scopes import Scope

MOST_BOXES = 80
_PART_BOXES = 40
# Beside boxes that stand out, so many operators in a row are plumbing, such as the making of a mask.
_FOLDED_RUN = 10
# Past so many boxes, the search for a loop gives up and takes it that there is one.
_MOST_SEARCHED = 1000

Path = tuple[Scope, ...]


class NodeRow(NamedTuple):
    """After its `own_inputs`, `inputs` has what its graphs read from outside. An absent value is -1."""

    operator: int
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attributes: tuple[tuple[int, int], ...] = ()
    source: int = 0
    targets: tuple[tuple[Any, ...], ...] = ()
    own_inputs: int = 0


class Group(NamedTuple):
    """A member is a node's position, or the complement of a group's. One without a name is a run of nodes."""

    name: str
    kind: str
    members: tuple[int, ...]


@dataclass(eq=False)
class _Box:
    """One call of a module, or without a scope one node. It feeds only boxes with a later `place`."""

    scope: Scope | None
    place: int
    nodes: list[int] = field(default_factory=list)
    readers: set["_Box"] = field(default_factory=set)


def grouped(
    nodes: Sequence[NodeRow],
    known: Sequence[Path | None],
    is_prominent: Sequence[bool],
    slots: Mapping[int, str],
) -> list[Group]:
    """`known` has each node's scopes, and `slots` each weight's name. The last group is the whole graph."""
    paths = _with_inferred_scopes(known, nodes) if any(known) and None in known else [p or () for p in known]
    groups: list[Group] = []

    def added(scope: Scope, members: Sequence[int]) -> int:
        groups.append(Group(*scope, tuple(members)))
        return ~(len(groups) - 1)

    def folded(scope: Scope, members: list[int], depth: int) -> int:
        if any(len(paths[number]) > depth for number in members):
            boxes = _without_loops(members, _calls(members, depth, nodes, paths, slots), nodes)
            if len(boxes) == 1 and (only := boxes[0].scope):
                name = ".".join(filter(None, (scope.name, only.name)))
                return folded(Scope(name, only.kind), members, depth + 1)
            members = [
                folded(box.scope, box.nodes, depth + 1) if box.scope else box.nodes[0] for box in boxes
            ]
        runs = [
            (is_plain, list(run))
            for is_plain, run in itertools.groupby(members, lambda m: m >= 0 and not is_prominent[m])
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

    folded(Scope(""), list(range(len(nodes))), 0)
    return groups


def _calls(
    members: list[int], depth: int, nodes: Sequence[NodeRow], paths: Sequence[Path], slots: Mapping[int, str]
) -> dict[int, tuple[Scope, int]]:
    """Each node's module at this depth, and which call of it. A flat graph does not record calls.

    A module whose nodes repeat exactly was called again, if they read weights or other nodes lie between.
    """
    by_scope: dict[Scope, list[int]] = {}
    for number in members:
        if len(paths[number]) > depth:
            by_scope.setdefault(paths[number][depth], []).append(number)
    calls: dict[int, tuple[Scope, int]] = {}
    for scope, own in by_scope.items():
        weights = [slots[value] for n in own for value in nodes[n].inputs if value in slots]
        period = len(own)
        if len(set(weights)) < len(weights) if weights else own[-1] - own[0] >= len(own):
            steps = [(nodes[n].operator, paths[n], *map(slots.get, nodes[n].inputs)) for n in own]
            divisors = (n for n in range(1, len(own) + 1) if len(own) % n == 0)
            period = next(n for n in divisors if steps[n:] == steps[:-n])
        calls |= {number: (scope, place // period) for place, number in enumerate(own)}
    return calls


def _without_loops(
    members: list[int], calls: Mapping[int, tuple[Scope, int]], nodes: Sequence[NodeRow]
) -> list[_Box]:
    """A node that needs what its module's box has led to belongs to another call, and starts a new box."""
    runs = [(call, list(run)) for call, run in itertools.groupby(members, lambda n: calls.get(n, n))]
    if len(runs) == len(dict(runs)):  # No call is interrupted, as is usual.
        return [_Box(call[0] if isinstance(call, tuple) else None, 0, run) for call, run in runs]
    boxes, latest, makers = list[_Box](), dict[object, _Box](), dict[int, _Box]()
    places = itertools.count()
    for number in members:
        call = calls.get(number)
        box = latest.get(call) if call else None
        sources = {makers[value] for value in nodes[number].inputs if value in makers} - {box}
        if box and any(source.place > box.place for source in sources):
            if len(after := _downstream(box)) > _MOST_SEARCHED or not sources.isdisjoint(after):
                box = None
            for moved in sorted(after if box else (), key=lambda other: other.place):
                moved.place = next(places)
        if box is None:
            box = latest[call] = _Box(call[0] if call else None, next(places))
            boxes.append(box)
        box.nodes.append(number)
        for value in nodes[number].inputs:
            if makers.get(value, box) is not box:
                makers[value].readers.add(box)
        makers.update((value, box) for value in nodes[number].outputs if value >= 0)
    return sorted(boxes, key=lambda box: box.place)


def _downstream(start: _Box) -> set[_Box]:
    found, waiting = {start}, [start]
    while waiting and len(found) <= _MOST_SEARCHED:
        waiting += (new := waiting.pop().readers - found)
        found |= new
    return found


def _with_inferred_scopes(paths: Sequence[Path | None], nodes: Sequence[NodeRow]) -> list[Path]:
    """A node that an optimizer made has no scope. It goes with its readers, if its sources lie there too."""
    inferred, readers = [path or () for path in paths], dict[int, Path]()
    for number in reversed(range(len(paths))):
        if paths[number] is None and (read_in := [readers[v] for v in nodes[number].outputs if v in readers]):
            inferred[number] = _shared(read_in)
        for value in nodes[number].inputs:
            if value >= 0:
                readers[value] = _shared([readers.get(value, inferred[number]), inferred[number]])
    makers: dict[int, Path] = {}
    for number, path in enumerate(inferred):
        if paths[number] is None:
            inferred[number] = _shared([path, *(makers[v] for v in nodes[number].inputs if v in makers)])
        makers |= {value: inferred[number] for value in nodes[number].outputs if value >= 0}
    return inferred


def _shared(paths: Sequence[Path]) -> Path:
    alike = itertools.takewhile(lambda scopes: len(set(scopes)) == 1, zip(*paths, strict=False))
    return tuple(scopes[0] for scopes in alike)
