"""A probe's two arguments are files: one of cases by name, and one for its answer to each."""

import json
import sys
import traceback
from pathlib import Path


def answer_each(examine):
    answers = {}
    for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            answers[name] = examine(case)
        # argparse refuses a command line by exiting.
        except (Exception, SystemExit):
            answers[name] = {"refused": traceback.format_exc(limit=-3)}
    Path(sys.argv[2]).write_text(json.dumps(answers))
