"""Sums and histograms of the request log, which charts and alerts read in its place."""
