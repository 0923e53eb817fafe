"""The grammar of the command line."""

import argparse
import os
import re
from typing import Any, NoReturn

from common.errors import closest

from .. import __version__
from ..findings import CommandError

_OVERRIDE = re.compile(r"[A-Za-z_][\w.\[\]-]*=")
_COMMANDS = {
    "status": "show the state of a run's tasks",
    "chat": "talk to the model with a run's draft, on this machine",
    "logs": "print a run's logs",
    "resume": "submit what a run has not finished",
    "cancel": "end all of a run's jobs",
    "triage": "name the cause of a failed run, or of any log, and its fix",
    "runs": "list runs, with their owner, state and GPU hours",
    "compare": "rank runs, beside the settings in which they differ",
    "clean": "free a run's bulky output",
    "fetch": "download what a recipe's jobs need, for nodes with no network",
    "new": "write a recipe for a model",
}
_OTHER_WORDS: dict[str, dict[str, Any]] = {
    "runs": {"metavar": "FOLDER", "help": "default: the profile's job_dir, or runs"},
    "compare": {"metavar": "RUN", "help": "run folders, or folders above runs"},
    "fetch": {"metavar": "RECIPE [KEY=VALUE]", "help": "the recipe, and its overrides"},
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str = "") -> None:
        super().__init__(
            prog,
            description=description,
            epilog=epilog,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.add_argument("--json", action="store_true", help="print only JSON, one object a line")

    def flag(self, *names: str, help: str) -> None:
        self.add_argument(*names, action="store_true", help=help)

    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message}. See {self.prog} --help")


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text} is no whole number above 0")
    return int(text)


def _add_cluster(parser: _Parser) -> None:
    parser.add_argument(
        "--cluster",
        default=os.environ.get("DRAFTLINE_CLUSTER"),
        metavar="NAME|FILE",
        help="the cluster profile (default: $DRAFTLINE_CLUSTER)",
    )


def _launch_parser() -> _Parser:
    commands = "\n".join(f"  {name:9}{text}" for name, text in _COMMANDS.items())
    parser = _Parser(
        "draftline",
        "Turn a recipe into a trained and measured speculative-decoding draft.",
        f"other commands, each with its own --help:\n{commands}",
    )
    parser.add_argument(
        "words", nargs="*", metavar="KEY=VALUE", help="override a value of the recipe"
    )
    parser.add_argument(
        "--yaml",
        default=[],
        nargs="+",
        action="extend",
        metavar="RECIPE",
        help="the recipe; with --dryrun or --rehearse, also several or a folder",
    )
    parser.add_argument(
        "--from",
        dest="source",
        metavar="RUN",
        help="read that run's output where the settings match; with no --yaml, take its recipe",
    )
    parser.flag("--dryrun", "--dry-run", help="check the recipe and print its chain; run nothing")
    parser.flag("--strict", help="let warnings fail too")
    parser.flag("--force", help="launch in spite of findings")
    parser.flag("--rehearse", help="run the recipe here, on a small random twin of its model")
    parser.flag("--trial", help="run it with a few dozen samples, and forecast the full run")
    parser.flag("-v", "--verbose", help="also print the job scripts")
    parser.flag("-y", "--yes", help="submit to a cluster without asking")
    parser.add_argument(
        "--executor", choices=("local", "slurm"), help="default: Slurm if there is one"
    )
    _add_cluster(parser)
    parser.add_argument("--to-yaml", metavar="FILE", help="write the merged recipe; run nothing")
    parser.add_argument("--version", action="version", version=f"draftline {__version__}")
    return parser


def _command_parser(name: str) -> _Parser:
    parser = _Parser(f"draftline {name}", _COMMANDS[name].capitalize() + ".")
    if name == "new":
        parser.add_argument("words", nargs="*", metavar="MODEL", help="a Hub id or a folder")
        parser.add_argument("-o", "--output", metavar="FILE", help="default: under examples/")
        _add_cluster(parser)
        return parser
    if name in _OTHER_WORDS:
        parser.add_argument("words", nargs="*", **_OTHER_WORDS[name])
        if name != "compare":
            _add_cluster(parser)
        return parser
    extra = {"logs": " [TASK]", "resume": " [KEY=VALUE ...]"}.get(name, "")
    parser.usage = f"%(prog)s [RUN{' | LOG_FILE' * (name == 'triage')}]{extra} [options]"
    parser.add_argument(
        "words", nargs="*", metavar="RUN", help="a run folder (default: the latest)"
    )
    if name == "status":
        parser.flag("--watch", help="follow the run to its end")
    if name == "chat":
        parser.add_argument("--prompt", metavar="TEXT", help="answer this and end; default: ask")
        parser.flag("--plain", help="decode without the draft, to compare")
        for flag, text in (
            ("--draft-length", "tokens drafted in a row"),
            ("--max-tokens", "the longest answer"),
        ):
            parser.add_argument(
                flag, type=_count, metavar="N", help=f"{text} (default: the benchmark's)"
            )
    if name == "logs":
        parser.flag("-f", "--follow", help="keep printing until the run ends")
        parser.flag("--all", help="include earlier attempts")
    if name == "clean":
        parser.flag("--keep-conversations", help="spare them too: they are small, and cost most")
    if name == "resume":
        _add_cluster(parser)
        parser.flag("--update-code", help="replace the run's code with this draftline's")
        parser.flag("--force", help="submit in spite of errors in the recipe")
        parser.flag("--complete", help="finish a partial task, and redo what used it")
    if name == "triage":
        parser.flag("--record", help="add the run's outcome to TRIAGE.md")
        parser.add_argument(
            "--into", metavar="FOLDER", help="where that is (default: draftline's checkout)"
        )
    if name in ("resume", "cancel", "clean"):
        parser.flag("-y", "--yes", help="ask nothing")
    return parser


def _is_override(word: str) -> bool:
    return bool(_OVERRIDE.match(word)) and not os.path.exists(word)


def parse_command(words: list[str]) -> tuple[str, argparse.Namespace]:
    """The command's module, and its arguments with `overrides` set apart from other `words`."""
    first = next((word for word in words if word != "--json"), "")
    if first in _COMMANDS:
        name, parser = first, _command_parser(first)
        words = [word for at, word in enumerate(words) if at != words.index(first)]
    elif first[:1].isalpha() and not _is_override(first) and "--yaml" not in words:
        match = closest(first, _COMMANDS)
        hint = f"Did you mean {match}?" if match else f"To launch a recipe: --yaml {first}"
        raise CommandError(f"{first} is no command. {hint}")
    else:
        name, parser = "launch", _launch_parser()
    arguments = parser.parse_intermixed_args(words)
    given = [*getattr(arguments, "yaml", ()), *arguments.words]
    takes_overrides = name in ("launch", "resume", "fetch")
    arguments.overrides = [
        word for word in words if word in given and takes_overrides and _is_override(word)
    ]
    arguments.words = [word for word in given if word not in arguments.overrides]
    if len(arguments.words) > {"launch": len(given), "compare": len(given), "logs": 2}.get(name, 1):
        parser.error(f"unexpected argument {arguments.words[-1]}")
    return name, arguments
