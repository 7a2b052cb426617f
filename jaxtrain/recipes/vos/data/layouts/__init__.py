"""Listing the files of each video, in the layouts of the benchmarks, of labelling tools and of a user's own folders."""
