"""Threads: events and records in segments, packs and snapshots."""
