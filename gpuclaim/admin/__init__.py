"""An admin's tools: installing, diagnosing, draining and accounting."""
