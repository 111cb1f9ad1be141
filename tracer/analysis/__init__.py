"""From totals and scans to verdicts, findings and the account of growth. It never touches a target."""
