"""Hand a step over to the server of `tests/support/warm_steps.py`, and stand in for it."""

import os
import sys


def _stand_in(address):
    import json
    import signal
    import socket

    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.connect(address)
    umask = os.umask(0)
    start = {"argv": sys.orig_argv[4:], "env": dict(os.environ), "cwd": os.getcwd(), "umask": umask}
    socket.send_fds(link, [json.dumps(start).encode()], [0, 1, 2])
    for passed_on in (signal.SIGTERM, signal.SIGINT):
        signal.signal(passed_on, lambda number, _: link.send(bytes([number])))
    status = int(link.recv(8) or -signal.SIGKILL)
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if sys.orig_argv[1:4] == ["-P", "-m", "common.steps"] and os.environ.get("WARM_STEPS"):
    _stand_in(os.environ["WARM_STEPS"])
