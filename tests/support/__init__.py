"""Servers, meters and settings that the tests and the benchmarks share."""
