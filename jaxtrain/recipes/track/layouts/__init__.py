"""The data sets' published layouts, and the result files that their benchmarks take."""
