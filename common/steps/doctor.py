"""The worker behind `launch.py doctor`. Its argument is `DoctorOptions` as JSON.

Its events are any number of `progress`, and then `examination` or `error`.
"""

import sys
from dataclasses import asdict

from ..doctor.examination import examine
from ..doctor.options import DoctorOptions
from .worker import Report, serve


def _examine(options: str, report: Report) -> None:
    asked = DoctorOptions.model_validate_json(options)
    report("examination", **asdict(examine(asked, lambda text: report("progress", text=text))))


if __name__ == "__main__":
    sys.exit(serve(_examine))
