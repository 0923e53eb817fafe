"""What one line of a log says: which failure it shows, if any, and how surely."""

import re
from dataclasses import dataclass
from enum import IntEnum

from .catalogue import Mode, Patterns, mode_of_code, modes
from .sieve import Line

_LONGEST = 1200

_LEVEL = re.compile(
    r"(?P<quiet>\b(INFO|DEBUG|TRACE|NOTICE|WARNING|(?<!NCCL )WARN)\b(?![=_])|\w*Warning:"
    r"|(?<!\w)[IW]\d{4} \d\d:|\[[IW]\d* "
    r"|(?i:(?<![\w.])(warning|note|hint|tip)[:\[]|\[(info|debug|warn|warning)\]"
    r"|level\W{1,4}(info|debug|warn)))"
    r"|\b(ERROR|FATAL|CRITICAL)\b|\berror[:\[]|\w(Error|Exception):"
)
_EXCEPTION = re.compile(r"(?<![\w.])[\w.]*[a-zA-Z](Error|Exception|Interrupt)(: |:?$)|\berror\[")
_ERROR = re.compile(
    r"(error|exception|fatal|critical|failed|failure)(:|\(|\]|\[| -| \|)|\berror \d|nccl warn"
    r"|\berror while|what\(\):|\[e\d* |\be\d{4} \d|core dumped|segmentation fault"
)
_LEVEL_OF_ERROR = re.compile(r"\b(ERROR|FATAL|CRITICAL)\b")
_OUR_CODE = re.compile(r"(?:^|[\s:\]])error\[([a-z-]+)\]: ")
_RANK = re.compile(r"\[(?:rank ?|default)(\d+)\]|Worker_(?:\w+_)?TP(\d+)| TP(\d+)\]|^ *(\d+): ")

# Source code in a traceback, and what a model was asked or answered.
_CODE = re.compile(
    r"""(^|[\]):] |  )\s*(raise \w|except[ :]|(el)?if .*:$|print\(|logg(er|ing)\.\w+\(|\#\s|f["']"""
    r"""|file "|(from \S+ )?import \w+$|def \w+\(|class \w+[(:])|^".*",?\)*$"""
    r"|^\++ |^│.*\d+ [│ ]|::test_\w+|\b(grep|echo) [-\"']"
)
_QUOTING = re.compile(
    r"""\b(prompt|content|text|question|answer|response|completion|instruction|user|assistant)"""
    r"""( ?#?\d+)?["']? ?[:=] ?\[?["']|^(prompt|question|answer|user|assistant)( ?#?\d+)?: """
)
_SURVIVED = re.compile(
    r"\b(retrying|will retry|trying (again|port|another|next)|(fall(ing|s)?|fell) back"
    r"|ignor(ed|ing)|skipping|continuing|recovered|harmless|non-fatal)\b"
)
# These count only before the match, in its sentence: real errors go on to give advice.
_SUPPOSING = re.compile(
    r"\b(avoid\w*|prevent\w*|in case|if|unless|may|might|could cause|can (cause|lead)|would|risk"
    r"|caught(?= \S*$)|handled|check(ing|ed)? for|watch(ing)? for|retr(y|ies) on"
    r"|(no|(?<![\w.=:] )(?<![\w.=:])0|zero|without|never)(?=( \w+)? $))\b((?![.!:] ).)*$"
)
_COUNTS_NONE = re.compile(r"[\w ]{0,16}['\"]? ?[:=] ?(0|false|none|no)\b(?![.\d])")
# What a process says because another, or an inner call, has failed.
_ECHO = re.compile(
    r"engine ?(core|process).*(fail|died|fatal)|enginedead|engine(generate)?error|workerproc"
    r"|childfailed|signalexception|calledprocesserror|keyboardinterrupt|cancellederror"
    r"|connection ?(reset|closed|refused)|broken ?pipe|nccl|distbackenderror|distnetworkerror"
    r"|rpc call to \w+ timed out|(?<!\w)timeouterror:?$|runtimeerror: cancelled"
    r"|event loop is closed|srun: |slurmstepd: |elastic[./]|error\(s\) in loading|traceback \(most"
)


class Weight(IntEnum):
    """How much a line proves, from most to least."""

    CODE = 0
    """One of our steps names the cause."""
    SIGN = 1
    HINT = 2
    """It shows a cause only if nothing else explains it."""
    VAGUE_CODE = 3
    EXCEPTION = 4
    """An error that no mode knows."""
    ERROR = 5
    ECHO = 6


@dataclass(frozen=True)
class Clue:
    line: Line
    weight: Weight
    mode: Mode | None = None

    @property
    def rank(self) -> int | None:
        match = _RANK.search(self.line.text)
        return int(match[match.lastindex or 0]) if match else None


def _states(patterns: Patterns, text: str) -> bool:
    """Whether the line says that it happened, and does not merely speak of it."""
    for pattern in patterns:
        if match := pattern.search(text):
            before = text[max(match.start() - 120, 0) : match.start()]
            quoted = _QUOTING.search(text, 0, match.start() + 1)
            if not (quoted or _SUPPOSING.search(before) or _COUNTS_NONE.match(text, match.end())):
                return True
    return False


def _matched(text: str, quiet: bool, is_error: bool) -> tuple[Weight, Mode] | None:
    found = []
    for mode in modes().values():
        if not quiet and _states(mode.signs + (mode.errors if is_error else ()), text):
            found.append((Weight.SIGN, mode))
        elif _states(mode.notices + (() if quiet else mode.hints), text):
            found.append((Weight.HINT, mode))
    allowed = [pair for pair in found if not any(p.search(text) for p in pair[1].unless)]
    return min(allowed, key=lambda pair: pair[0], default=None)


def _unexplained(line: Line, text: str) -> Clue:
    if _ECHO.search(text):
        return Clue(line, Weight.ECHO)
    return Clue(line, Weight.EXCEPTION if _EXCEPTION.search(line.text) else Weight.ERROR)


def _shortened(line: Line) -> Line:
    """An error starts a long line, or is glued to the end of other output."""
    if len(line.text) <= 2 * _LONGEST:
        return line
    inner = _EXCEPTION.search(line.text, _LONGEST - 100)
    start = min(inner.start() if inner else len(line.text), len(line.text) - _LONGEST)
    return Line(line.number, f"{line.text[:_LONGEST]} … {line.text[start : start + _LONGEST]}")


def clue_in(line: Line) -> Clue | None:
    line = _shortened(line)
    text, level = line.text.lower(), _LEVEL.search(line.text)
    quiet = bool(level and level["quiet"])
    code = None if quiet else _OUR_CODE.search(text)
    ours = mode_of_code(code[1]) if code else None
    if code and ours and code[1] in ours.codes:
        return Clue(line, Weight.CODE, ours)
    if not ours and (_CODE.search(text) or _SURVIVED.search(text)):
        return None
    is_error = not quiet and bool(
        _ERROR.search(text) or _EXCEPTION.search(line.text) or _LEVEL_OF_ERROR.search(line.text)
    )
    if matched := _matched(text, quiet, is_error):
        return Clue(line, *matched)
    if ours:
        return Clue(line, Weight.VAGUE_CODE, ours)
    return _unexplained(line, text) if is_error and not _QUOTING.search(text) else None
