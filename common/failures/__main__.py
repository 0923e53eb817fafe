"""`python -m common.failures LOG`: print the log's cause if a retry can help, and else nothing."""

import sys

from .verdict import chunks_of, read_log

if __name__ == "__main__":
    with open(sys.argv[1], "rb") as log:
        verdict = read_log(chunks_of(log))
    if verdict.may_retry:
        print(verdict.cause)
