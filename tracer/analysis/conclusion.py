"""Joins what the trace, the scans and the kernel have seen into findings, live and in a replay alike.

Lost blocks, growing owners, and growing sites that no scan has seen each claim a part of the growth. If their
claims leave most of the kernel's count unexplained, a culprit is looked for. What is still left is a finding
itself, so that the findings and the account always add up to what was measured.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tracer.analysis import culprits
from tracer.analysis.account import Measured, is_beyond_chance, shares_of
from tracer.analysis.claims import Claim, Witnesses
from tracer.analysis.findings import rates_by_module, suspicion, with_their_descriptors
from tracer.analysis.hoards import borne_out, claim_owners, claim_unseen, is_seen
from tracer.analysis.losses import claim_losses
from tracer.growth import SHORTEST_SPAN
from tracer.model import LEAKING, Finding, Growth, Heap, OwnerPath, Share, Site, Verdict


class Conclusion(NamedTuple):
    findings: list[Finding]  # the most suspicious first
    heap: Heap | None
    account: tuple[Share, ...]
    members: Mapping[int, Site]  # the sites of the findings, by id
    owner_verdicts: Mapping[OwnerPath, Verdict]

    def settled(self, site: Site) -> Site:
        """The site with its final verdict, given that of the trace alone."""
        if member := self.members.get(site.id):
            return member
        owner = self.owner_verdicts.get(site.reachability.holder) if site.reachability else None
        if owner == "steady" and is_seen(site, self.heap):
            return site._replace(verdict="steady", bytes_per_second=0.0, blocks_per_second=0.0, evidence=None)
        return site._replace(verdict="undecided") if site.verdict in LEAKING else site


def conclude(witnesses: Witnesses, measured: Measured | None) -> Conclusion:
    if witnesses.heap:
        witnesses = witnesses._replace(heap=borne_out(witnesses.heap, witnesses.sites))
    claims = _claims(witnesses)
    if measured and _is_mostly_unexplained(measured, claims):
        witnesses, claims = _with_a_culprit(witnesses, measured, claims)

    members = _members(claims)
    findings = [
        finding._replace(sites=tuple(members[site.id] for site in finding.sites)) for finding, _ in claims
    ]
    findings = with_their_descriptors(findings)
    account = shares_of(measured, findings) if measured else ()
    if measured and _is_mostly_unexplained(measured, claims) and not _owners_will_soon_tell(witnesses):
        findings += _as_a_finding(measured, _unexplained(measured, claims))
    heap = witnesses.heap
    verdicts = {owner.path: owner.verdict for owner in heap.owners} if heap else {}
    return Conclusion(sorted(findings, key=suspicion), heap, account, members, verdicts)


def with_account(growth: Growth, conclusion: Conclusion, measured: Measured | None) -> Growth:
    return growth._replace(
        by_module=rates_by_module(conclusion.members.values()),
        bytes_per_second=measured.rate if measured else None,
        verdict=measured.verdict if measured else "undecided",
        evidence=measured.evidence if measured else None,
        account=conclusion.account,
        heap_bytes_per_second=conclusion.heap.bytes_per_second if conclusion.heap else None,
    )


def _claims(witnesses: Witnesses) -> list[Claim]:
    lost = claim_losses(witnesses)
    taken = {site for claim in lost for site in claim.shares}
    growing = (site for site in witnesses.sites if site.verdict == "growing" and site.id not in taken)
    return [*lost, *claim_owners(witnesses), *claim_unseen(witnesses, growing)]


def _members(claims: Sequence[Claim]) -> dict[int, Site]:
    """Each site with its share of its findings' rates. It may both lose blocks and fill an owner."""
    members: dict[int, Site] = {}
    rates: dict[int, float] = defaultdict(float)
    for finding, shares in claims:
        for site in finding.sites:
            if (share := shares.get(site.id)) is not None:
                rates[site.id] += share * finding.bytes_per_second
                site = members.get(site.id, site)
                blocks = rates[site.id] * site.live_blocks / max(site.live_bytes, 1)
                site = site._replace(
                    bytes_per_second=rates[site.id],
                    rate_error=finding.rate_error * share**0.5,
                    blocks_per_second=blocks if site.live_blocks > 1 else 0.0,
                )
            members[site.id] = site
    return members


def _unexplained(measured: Measured, claims: Sequence[Claim]) -> float:
    rows = shares_of(measured, [finding for finding, _ in claims])
    return sum(share.bytes_per_second for share in rows if share.what == "unexplained")


def _is_mostly_unexplained(measured: Measured, claims: Sequence[Claim]) -> bool:
    rises = measured.verdict == "growing" or measured.is_large
    return rises and 2 * _unexplained(measured, claims) >= measured.rate


def _owners_will_soon_tell(witnesses: Witnesses) -> bool:
    """Scans begin a little after the attach, so their first verdicts come a moment after the kernel's."""
    owners = witnesses.heap.owners if witnesses.heap else ()
    spans = [owner.evidence.seconds for owner in owners if owner.evidence]
    return witnesses.scan_is_near and bool(spans) and max(spans) < SHORTEST_SPAN


def _with_a_culprit(
    witnesses: Witnesses, measured: Measured, claims: list[Claim]
) -> tuple[Witnesses, list[Claim]]:
    """Puts the unexplained growth down to an owner, or else to a bug's sites, or else to one unseen site."""
    rate = _unexplained(measured, claims)
    taken = {site.id for finding, _ in claims for site in finding.sites}
    free = [site for site in witnesses.sites if site.id not in taken]
    match = culprits.matching_sites(witnesses, rate, measured.error, free)
    if measured.verdict != "growing":
        if not match:
            return witnesses, claims
        rate = match.bytes_per_second  # the kernel's is too rough for more than to bear it out
    if heap := witnesses.heap and culprits.with_a_growing_owner(witnesses.heap, rate, measured, match):
        witnesses = witnesses._replace(heap=heap)
    elif match and (measured.is_large or is_beyond_chance(measured.evidence)):
        shares = {site.id: site.bytes_per_second / match.bytes_per_second for site in match.sites}
        if not match.evidence:
            match = match._replace(
                bytes_per_second=rate, rate_error=measured.error, evidence=measured.evidence
            )
        return witnesses, [*claims, Claim(match._replace(note=culprits.OWNER_UNCLEAR), shares)]
    else:
        witnesses = witnesses._replace(sites=culprits.with_a_growing_site(witnesses, rate, measured, free))
    return witnesses, _claims(witnesses)


def _as_a_finding(measured: Measured, rate: float) -> list[Finding]:
    if measured.verdict != "growing" or (gain := rate * measured.evidence.seconds) < measured.warm_up_bytes:
        return []
    finding = Finding((), (), "mmap", "growing", round(gain), 0, rate, measured.error, 0.0)
    return [finding._replace(evidence=measured.evidence)]
