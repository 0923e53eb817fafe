"""The catalogue of failure modes, and the reader that finds them in a log.

It needs only the standard library, so that any job can ask whether a retry can help.
"""
