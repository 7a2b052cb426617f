"""Readers for the data sets' published layouts, and writers for their benchmarks' result files."""
