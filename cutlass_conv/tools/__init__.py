"""Comparing, explaining, warming up, checking and timing."""
