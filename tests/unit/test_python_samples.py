"""What a scan's result says of the Python objects that the gate has followed."""

import numpy as np

from tracer.analysis.fates import by_site, lost_earlier
from tracer.analysis.objects import as_if_pooled
from tracer.engine.recording.totals import Blocks
from tracer.model import BlockGroup
from tracer.scan_result import Fate, Fates, Scan

NAMES = (None, "str", "tuple", "int")


def traced(*rows, version=12, lost=()):
    """Each row has a site, a type, the size asked for, the usable one, and a fate."""
    site, names, asked, usable, fate = zip(*rows)
    addresses, ones = np.arange(len(rows), dtype=np.uint64), np.ones(len(rows), np.uint64)
    types = np.array([NAMES.index(name) for name in names])
    no_owner = np.full(len(rows), -1)
    fates = Fates(addresses, np.array(fate), np.array(usable), no_owner, types, NAMES, frozenset((1, 2, 3)))
    scan = Scan((), census=lost, lost=lost, owners=(), traced=fates, python_version=version)
    return scan, Blocks(addresses, np.array(asked, np.uint64), 10 * ones, np.array(site), np.zeros(len(rows)))


def test_a_lost_sample_counts_with_its_fellows_in_the_pools():
    lost = BlockGroup("str", 64, 18), BlockGroup("str", 72, 3)
    of_gate, of_malloc = (0, "str", 60, 72, Fate.DIRECTLY_LOST), (1, "str", 60, 72, Fate.DIRECTLY_LOST)
    scan, blocks = traced(of_gate, of_gate, of_malloc, lost=lost)
    scan = as_if_pooled(scan, blocks.size, blocks.site == 0)
    assert scan.lost == scan.census == (BlockGroup("str", 64, 20), BlockGroup("str", 72, 1))
    sites = by_site(scan, blocks)
    assert sites[0].lost_groups == (("str", 64, 20),)
    assert lost_earlier(scan, sites) == ()


def test_only_a_site_of_nothing_but_reused_types_may_be_a_bystander():
    rows = [
        (0, "tuple", 64),
        (1, "tuple", 64),
        (1, "str", 60),
        (2, None, 120),
        (3, None, 300),
        (4, "int", 28),
    ]
    for version, reused in ((12, [0, 2]), (14, [0, 2, 4])):
        sites = by_site(*traced(*((*row, 72, Fate.HELD) for row in rows), version=version))
        assert [site for site, found in sites.items() if found.is_reused] == reused
