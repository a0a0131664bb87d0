"""Counters, histograms and the reasons that label them."""
