"""Recorded cases: what they hold, and how a run is held against one. Nothing here runs an agent."""
