"""Attention for training-time test, in memory that grows only linearly with a row's length."""
