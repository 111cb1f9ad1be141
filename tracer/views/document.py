"""The JSON of top, run and report. Scripts rely on these names: add to them, never change one."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tracer.analysis.forecast import expected
from tracer.blind_spots import BlindSpot
from tracer.model import (
    BlockGroup,
    Cost,
    Coverage,
    Evidence,
    Finding,
    Forecast,
    Frame,
    Growth,
    Heap,
    Loss,
    Memory,
    Owner,
    Reachability,
    Site,
    Snapshot,
    Target,
)
from tracer.owner_paths import bare_steps
from tracer.views.filters import filters_document
from tracer.views.names import finding_name
from tracer.views.references import rising

SCHEMA = 1
Json = dict[str, Any]
_LAST_DATE = 253_402_300_800  # Unix time of the year 10000, which ISO 8601 cannot write


def document(snapshot: Snapshot) -> Json:
    frame = cache(frame_document)  # stacks have most of their frames in common
    return {
        "schema": SCHEMA,
        "target": target_document(snapshot.target),
        "processes": [target_document(part.target) for part in snapshot.parts],
        "engine": snapshot.engine,
        "started": finite(snapshot.started),
        "seconds": finite(snapshot.seconds),
        "ended": snapshot.ended,
        **blind_spots_document(snapshot.blind_spots),
        "smallest_leak_bytes_per_second": finite(snapshot.smallest_leak),
        "scanned_at_seconds": finite(snapshot.scanned),
        "checked_processes": snapshot.checked_processes,
        "memory": snapshot.memory and _memory(snapshot.memory),
        "growth": snapshot.growth and _growth(snapshot.growth),
        "forecasts": [_forecast(forecast, snapshot) for forecast in expected(snapshot)],
        "heap": snapshot.heap and _heap(snapshot.heap),
        "cost": snapshot.cost and _cost(snapshot.cost),
        "suppressed": [
            {
                "rule": rule.rule,
                "sites": rule.sites,
                "live_bytes": rule.live_bytes,
                "live_blocks": rule.live_blocks,
            }
            for rule in snapshot.suppressed
        ],
        "filters": filters_document(snapshot.filters),
        "lost_earlier": [_lost_group(group) for group in snapshot.lost_earlier],
        "findings": [_finding(finding, frame) for finding in snapshot.findings],
        "owners": owners_document(snapshot.heap.owners) if snapshot.heap else None,
        "sites": [_site(site, frame) for site in snapshot.sites],
    }


def render_json(content: Json) -> str:
    """On one line. With an indent, `json` encodes in Python and not in C, and takes six times as long."""
    return json.dumps(content, allow_nan=False) + "\n"


def blind_spots_document(spots: Sequence[BlindSpot]) -> Json:
    return {"blind_spots": [spot.text for spot in spots], "blind_spot_codes": [spot.code for spot in spots]}


def target_document(target: Target) -> Json:
    return {
        "pid": target.pid,
        "command": target.command,
        "host": target.host or None,
        "job": target.job and target.job._asdict(),
        "versions": dict(target.versions),
    }


def frame_document(frame: Frame) -> Json:
    return {
        "function": frame.function,
        "module": frame.module,
        "offset": frame.offset,
        "file": frame.file,
        "line": frame.line,
        "language": frame.language,
        "inlined": frame.inlined,
        "build_id": frame.build_id,
        "symbol": frame.symbol,
    }


def _site(site: Site, frame: Callable[[Frame], Json]) -> Json:
    stack = site.stack
    return {
        "id": site.id,
        "kind": stack.kind,
        "allocator": stack.allocator,
        **_judgement(site, stack.kind == "fd"),
        "live_bytes_error": finite(site.bytes_error),
        "exact": site.exact,
        "allocated_blocks": site.allocated_blocks,
        "freed_blocks": site.freed_blocks,
        "mean_age_seconds": finite(site.age),
        "reachability": site.reachability and _reachability(site.reachability),
        "refers_to": [{"name": name, "descriptors": count} for name, count in site.refers_to],
        "pid": site.pid,
        "stack_complete": stack.complete,
        "lead_frame": stack.lead if stack.frames else None,
        "frames": list(map(frame, stack.frames)),
    }


def finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _judgement(holder: Site | Finding, descriptors: bool) -> Json:
    return {
        "verdict": holder.verdict,
        "live_bytes": holder.live_bytes,
        "live_blocks": holder.live_blocks,
        "bytes_per_second": finite(holder.bytes_per_second),
        "bytes_per_second_error": None if descriptors else finite(holder.rate_error),
        "blocks_per_second": finite(holder.blocks_per_second),
        "blocks_per_second_error": finite(holder.rate_error) if descriptors else None,
        "evidence": holder.evidence and _evidence(holder.evidence),
    }


def _finding(finding: Finding, frame: Callable[[Frame], Json]) -> Json:
    return {
        "kind": finding.kind,
        **_judgement(finding, finding.kind == "fd"),
        "name": finding_name(finding),
        "owner": None if finding.owner is None else bare_steps(finding.owner),
        "type": finding.type,
        "sizes": list(finding.sizes),
        "piled_bytes": finding.piled_bytes,
        "note": finding.note,
        "pid": finding.pid,
        "site_ids": [site.id for site in finding.sites],
        "frames": list(map(frame, finding.frames)),
    }


def _evidence(evidence: Evidence) -> Json:
    return {
        "witness": evidence.witness,
        "gain": finite(evidence.gain),
        "seconds": finite(evidence.seconds),
        "rises": evidence.rises,
        "falls": evidence.falls,
        "chance": finite(evidence.chance),
    }


def _net_growth(level: Owner | Loss) -> Json:
    return {
        "verdict": level.verdict,
        "bytes_per_second": finite(level.bytes_per_second),
        "bytes_per_second_error": None if level.bytes_per_second is None else finite(level.rate_error),
        "evidence": level.evidence and _evidence(level.evidence),
    }


def owners_document(owners: Sequence[Owner]) -> list[Json]:
    return [
        {
            "path": bare_steps(owner.path),
            "bytes": owner.bytes,
            "blocks": owner.blocks,
            "elements": owner.elements,
            "container": owner.container,
            **_net_growth(owner),
            "types": [
                {"type": each.type, "bytes": each.bytes, "blocks": each.blocks} for each in owner.types
            ],
        }
        for owner in owners
    ]


def _loss(loss: Loss) -> Json:
    return {
        "type": loss.type,
        "size": loss.size,
        "bytes": loss.bytes,
        "blocks": loss.blocks,
        "probable_blocks": loss.probable_blocks,
        **_net_growth(loss),
    }


def _heap(heap: Heap) -> Json:
    return {
        "scans": heap.scans,
        "live_bytes": heap.live_bytes,
        "live_blocks": heap.live_blocks,
        "lost_bytes": heap.lost_bytes,
        "free_bytes": heap.free_bytes,
        "overhead_bytes": heap.overhead_bytes,
        "judged": heap.coverage and coverage_document(heap.coverage),
        "verdict": heap.verdict,
        "losses": list(map(_loss, heap.losses)),
        "rising_counts": rising_counts_document(heap),
    }


def coverage_document(coverage: Coverage) -> Json:
    return {
        "share": round(coverage.share, 4),
        "bytes": coverage.judged_bytes,
        "private_bytes": coverage.private_bytes,
        "rest": [{"name": name, "bytes": size} for name, size in coverage.rest],
    }


def rising_counts_document(heap: Heap | None) -> list[Json]:
    return [
        {"object": each.what, "references": each.references, "per_second": finite(each.per_second)}
        for each in rising(heap)
    ]


def _forecast(forecast: Forecast, snapshot: Snapshot) -> Json:
    reached = snapshot.started + snapshot.seconds + forecast.seconds
    is_a_date = 0 <= reached < _LAST_DATE
    return {
        "limit": forecast.limit,
        "room": forecast.room,
        "per_second": finite(forecast.per_second),
        "seconds": finite(forecast.seconds),
        "time": finite(reached),
        "date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(reached)) if is_a_date else None,
    }


def _reachability(scan: Reachability) -> Json:
    return {
        "directly_lost_bytes": scan.direct_bytes,
        "indirectly_lost_bytes": scan.indirect_bytes,
        "lost_blocks": scan.lost_blocks,
        "held_bytes": scan.held_bytes,
        "held_by": bare_steps(scan.holder),
        "type": scan.type,
    }


def _lost_group(group: BlockGroup) -> Json:
    return {
        "type": group.type,
        "size": group.size,
        "bytes": group.bytes,
        "blocks": group.blocks,
        "indirect_blocks": group.indirect_blocks,
        "probable_blocks": group.probable_blocks,
        "likely_site_id": group.origin,
    }


def _memory(memory: Memory) -> Json:
    return {
        "virtual_bytes": memory.virtual_bytes,
        "resident_bytes": memory.resident_bytes,
        "anonymous_bytes": memory.anonymous_bytes,
        "swap_bytes": memory.swap_bytes,
        "headroom_bytes": memory.headroom_bytes,
        "limited_by": memory.limited_by,
        "descriptors": memory.descriptors,
        "descriptor_limit": memory.descriptor_limit,
    }


def _growth(growth: Growth) -> Json:
    return {
        "resident_bytes": growth.resident_bytes,
        "explained_bytes": growth.explained_bytes,
        "rest": [{"name": name, "bytes": count} for name, count in growth.rest],
        "by_module": [{"module": path, "bytes_per_second": finite(rate)} for path, rate in growth.by_module],
        "advice": growth.advice,
        "verdict": growth.verdict,
        "bytes_per_second": finite(growth.bytes_per_second),
        "evidence": growth.evidence and _evidence(growth.evidence),
        "account": [
            {"name": row.what, "bytes_per_second": finite(row.bytes_per_second)} for row in growth.account
        ],
        "heap_bytes_per_second": finite(growth.heap_bytes_per_second),
        "unexplained_bytes_per_second": finite(growth.unexplained_bytes_per_second),
        "process_seconds": finite(growth.process_seconds),
    }


def _cost(cost: Cost) -> Json:
    return {
        "added_cores": finite(cost.added),
        "target_cores": finite(cost.target),
        "budget_percent": finite(cost.budget_percent),
        "seen_share": finite(cost.seen_share),
        "percent_to_see_all": finite(cost.percent_to_see_all),
    }
