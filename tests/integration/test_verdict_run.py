"""`run --fail-on-leak` as a regression test."""

import json

import pytest

from tests.support import leaktop


@pytest.mark.parametrize("version, status, verdicts", [("leaky", 3, ["lost"]), ("fixed", 0, [])])
def test_a_short_run_fails_only_if_it_loses_memory(root, build, version, status, verdicts):
    done = leaktop("run", "--fail-on-leak", "--format", "json", "--", build("verdict_regression.c"), version)
    findings = json.loads(done.stdout)["findings"]
    assert (done.returncode, [finding["verdict"] for finding in findings]) == (status, verdicts)
    assert all(finding["frames"][0]["function"] == "serve" for finding in findings)
