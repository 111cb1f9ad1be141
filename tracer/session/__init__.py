"""The loop: joins an engine to the analysis, and publishes snapshots."""
