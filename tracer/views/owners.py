"""Who holds the heap: the owners of a scan as a tree, and as a table."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tracer.model import LEAKING, Heap, Loss, Owner, OwnerPath, Verdict
from tracer.text import format_bytes
from tracer.views import figures
from tracer.views.names import owner_name, type_name

LOST = "(lost)"  # the first step of the paths under which lost blocks are listed beside the owners
ITSELF = "(itself)"  # the last step for what an owner holds apart from the owners inside it
_MAIN_TYPE_SHARE = 0.5  # for "mostly"


class Branch(NamedTuple):
    """A place in the tree of owners, with the totals of all that lies under it."""

    path: OwnerPath
    steps: OwnerPath  # the end of its path, from where its parent's stops
    bytes: int
    blocks: int
    verdict: Verdict  # the gravest
    bytes_per_second: float | None
    rate_error: float
    owner: Owner | None  # only a leaf has one
    children: tuple[Branch, ...]  # what keeps rising first, then the largest

    def walk(self) -> Iterator[Branch]:
        """Itself and all below it, each parent before its children."""
        yield self
        for child in self.children:
            yield from child.walk()


def loss_name(loss: Loss) -> str:
    what = f"{type_name(loss.type)}, {loss.size:,} B" if loss.type else f"blocks of {loss.size:,} B"
    if loss.probable_blocks and loss.probable_blocks < loss.blocks:
        return f"{what} (some only probably)"
    return f"{what} (probably)" if loss.probable_blocks else what


def _as_owner(loss: Loss) -> Owner:
    return Owner(
        (LOST, loss_name(loss)),
        loss.bytes,
        loss.blocks,
        verdict=loss.verdict,
        bytes_per_second=loss.bytes_per_second,
        rate_error=loss.rate_error,
        evidence=loss.evidence,
    )


def with_losses(heap: Heap) -> list[Owner]:
    return [*heap.owners, *map(_as_owner, heap.losses)]


def rank(item: Owner | Branch) -> tuple[float, int]:
    """A sort key: what keeps rising, the fastest first, and then the largest."""
    return -(item.bytes_per_second or 0) if item.verdict in LEAKING else math.inf, -item.bytes


def tree(heap: Heap) -> tuple[Branch, ...]:
    """The top branches. With the lost blocks among them, they add up to the blocks in use."""
    return _branches(with_losses(heap), ())


def _branches(owners: Iterable[Owner], parent: OwnerPath) -> tuple[Branch, ...]:
    """Groups the owners below `parent` by their next step. A group of several becomes a branch, and so on."""
    depth = len(parent)
    groups: dict[OwnerPath, list[Owner]] = defaultdict(list)
    for owner in owners:
        groups[owner.path[depth : depth + 1]].append(owner)
    branches = []
    for step, members in groups.items():
        if step and len(members) > 1:
            path = _common_start([member.path for member in members])
            branches.append(_joined(path, depth, _branches(members, path)))
        else:
            branches += [
                _leaf(member, member.path if step else (*parent, ITSELF), depth) for member in members
            ]
    return tuple(sorted(branches, key=rank))


def _common_start(paths: Sequence[OwnerPath]) -> OwnerPath:
    """Steps that do not fork make one row."""
    first, last = min(paths), max(paths)
    forks = (place for place, (one, other) in enumerate(zip(first, last)) if one != other)
    return first[: next(forks, len(first))]


def _leaf(owner: Owner, path: OwnerPath, depth: int) -> Branch:
    rate, error = owner.bytes_per_second, owner.rate_error
    return Branch(path, path[depth:], owner.bytes, owner.blocks, owner.verdict, rate, error, owner, ())


def _joined(path: OwnerPath, depth: int, children: tuple[Branch, ...]) -> Branch:
    rates = [child.bytes_per_second for child in children if child.bytes_per_second is not None]
    return Branch(
        path,
        path[depth:],
        sum(child.bytes for child in children),
        sum(child.blocks for child in children),
        figures.gravest(child.verdict for child in children),
        sum(rates) if rates else None,
        math.hypot(*(child.rate_error for child in children)),
        None,
        children,
    )


def contents(owner: Owner) -> str:
    """Such as `std::map of 10,000 elements, mostly Job`. Empty if nothing is known."""
    parts = []
    if owner.elements is not None:
        elements = figures.plural(owner.elements, "element")
        parts.append(f"{type_name(owner.container)} of {elements}" if owner.container else elements)
    elif owner.container:
        parts.append(type_name(owner.container))
    main = next((share for share in owner.types if share.bytes > _MAIN_TYPE_SHARE * owner.bytes), None)
    if main and main.type:
        parts.append(f"mostly {type_name(main.type)}")
    return ", ".join(parts)


def growth_of(item: Owner | Branch) -> str:
    """For a table."""
    rate = item.bytes_per_second
    is_evident = rate is not None and figures.is_evident(item.verdict, rate, item.rate_error)
    return figures.format_rate(rate or 0) if is_evident else "-"


def owner_table(owners: Sequence[Owner], rows: int) -> list[str]:
    """Lines of text, with a last one for all the owners that have no row."""
    ranked = sorted(owners, key=rank)
    is_judged = any(owner.bytes_per_second is not None for owner in owners)
    layout = "{0:<9} {1:>8} {2:>7} {3:>11}  {4}" if is_judged else "{1:>8} {2:>7}  {4}"
    lines = [layout.format("VERDICT", "HELD", "BLOCKS", "GROWTH", "OWNER")]
    for owner in ranked[:rows]:
        name = ": ".join(filter(None, (owner_name(owner.path), contents(owner))))
        size, blocks = format_bytes(owner.bytes), figures.format_count(owner.blocks)
        lines.append(layout.format(owner.verdict, size, blocks, growth_of(owner), name))
    if rest := ranked[rows:]:
        held = format_bytes(sum(owner.bytes for owner in rest))
        lines.append(f"and {figures.plural(len(rest), 'more owner')} with {held}")
    return lines if owners else []


def describe_heap(heap: Heap) -> str:
    parts = [f"{format_bytes(heap.live_bytes)} in use"]
    if heap.losses:
        is_certain = not any(loss.probable_blocks for loss in heap.losses)
        parts.append(f"{format_bytes(heap.lost_bytes)} of it lost{'' if is_certain else ' or probably so'}")
    if heap.free_bytes is not None:
        parts.append(f"{format_bytes(heap.free_bytes)} free")
    if heap.coverage:
        parts.append(f"{heap.coverage.share:.0%} of private memory judged")
    return ", ".join(parts)
