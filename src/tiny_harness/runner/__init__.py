"""Driving tasks: one runner for each, until it must wait."""
