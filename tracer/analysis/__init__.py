"""From totals to verdicts: trend, findings, reachability and accounting."""
