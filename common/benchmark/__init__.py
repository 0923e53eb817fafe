"""Measure a draft against plain decoding, and judge the figures."""
