"""What one line of a log says: which failure it shows, if any, and how surely."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from .catalogue import Mode, Patterns, mode_of_code, modes
from .sieve import Line

_LONGEST = 1200

_LEVEL = re.compile(
    r"(?P<quiet>\b(INFO|DEBUG|TRACE|NOTICE|WARNING|(?<!NCCL )WARN)\b(?![=_])|\w*Warning:"
    r"|(?<!\w)[IW]\d{4} \d\d:|\[[IW](\d* |\])"
    r"|(?i:(?<![\w.])(warning|note|hint|tip)[:\[]|\[(info|debug|warn|warning)\]"
    r"|level\W{1,4}(info|debug|warn)))"
    r"|\b(ERROR|FATAL|CRITICAL)\b|\berror[:\[]|\w(Error|Exception):"
)
_EXCEPTION = re.compile(r"(?<![\w.])[\w.]*[a-zA-Z](Error|Exception|Interrupt)(: |:?$)|\berror\[")
# Slurm, pyxis, Apptainer, pydantic and TensorRT-LLM report errors without an exception's name.
_REPORTED_ERROR = re.compile(
    r"\b(s[a-z]+|slurm\S+|pyxis): (error|fatal): |FATAL:|^(\S+ ){0,6}(Error|ERROR):|Value error, "
    r"|\[(E|ERROR)\] |\[[EF]\d* \d|\"error\": ?[\"{]"
)
# A programmer's slip may name any subject.
_SLIP = re.compile(r"\b(Type|Attribute|Name|Index|UnboundLocal|Syntax)Error")
_ERROR = re.compile(
    r"(?<![\w./-])(?<!\b0 )(?<!\bno )(error|exception|fatal|critical|failed|failure|cannot|unable)"
    r"\b(?![=.]\w|['\"]?: (0|none|null|false)\b)|error\(|nccl warn|what\(\):|\[e\d* |\be\d{4} \d"
    r"|core dumped|segmentation fault|command not found"
)
_OUR_CODE = re.compile(r"(?:^|[\s:\]])error\[([a-z-]+)\]: ")
_RANK = re.compile(r"\[(?:rank ?|default)(\d+)\]|Worker_(?:\w+_)?TP(\d+)| TP(\d+)\]|^ *(\d+): ")

# Source code in a traceback, and what a model was asked or answered.
_CODE = re.compile(
    r"""(^|[\]):] |  )\s*(raise \w|except[ :]|(el)?if .*:$|print\(|logg(er|ing)\.\w+\(|\#\s|f["']"""
    r"""|file "|(from \S+ )?import \w+$|def \w+\(|class \w+[(:])|^".*",?\)*$"""
    r"|^\++ |^│.*\d+ [│ ]|::test_\w+|\w = \w+(_dict|_mapping)\[|\b(grep|echo) [-\"']"
)
_QUOTING = re.compile(
    r"""\b(prompt|content|text|question|answer|response|completion|instruction|user|assistant)"""
    r"""( ?#?\d+)?["']? ?[:=] ?\[?["']|^(prompt|question|answer|user|assistant)( ?#?\d+)?: """
)
_SURVIVED = re.compile(
    r"\b(retrying|will retry|trying (again|port|another|next)|(fall(ing|s)?|fell) back"
    r"|ignor(ed|ing)|ignore import|optional (dep|mod|pack)\w+"
    r"|skipping|continuing|recovered|harmless|non-fatal)\b"
)
# These count only before the match, in its sentence: real errors go on to give advice.
_SUPPOSING = re.compile(
    r"\b(avoid\w*|prevent\w*|in case|if|unless|may|might|could cause|can (cause|lead)|would|risk"
    r"|caught(?= \S*$)|handled|check(ing|ed)? for|watch(ing)? for|retr(y|ies) on"
    r"|(no|(?<![\w.=:] )(?<![\w.=:])0|zero|without|never)(?=( \w+)? $))\b((?![.!:] ).)*$"
)
_COUNTS_NONE = re.compile(r"(?! reason=)[\w ]{0,16}['\"]? ?[:=] ?(0|false|none|no)\b(?![.\d]| \w)")
_SUPPOSED = re.compile(r"((?![.!:] ).){0,60}\b(would|will|may|might|(dis|en)abled|handler|guard)\b")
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


class Tone(IntEnum):
    """The graver a line, the looser the patterns that may judge it."""

    QUIET = 0
    PLAIN = 1
    ERROR = 2
    EXCEPTION = 3


def _tone(line: str, text: str, continues: bool) -> Tone:
    level = _LEVEL.search(line)
    if level and level["quiet"]:
        return Tone.QUIET
    if _EXCEPTION.search(line) or _REPORTED_ERROR.search(line):
        return Tone.ERROR if _SLIP.search(line) else Tone.EXCEPTION
    if continues or _ERROR.search(text):
        return Tone.ERROR
    return Tone.PLAIN


def _states(patterns: Patterns, text: str, tone: Tone) -> bool:
    """Whether the line says that it happened, and does not merely speak of it."""
    for match in filter(None, (pattern.search(text) for pattern in patterns)):
        before = text[max(match.start() - 120, 0) : match.start()]
        in_passing = tone == Tone.PLAIN and (
            before.endswith(tuple("\"'`")) or _SUPPOSED.match(text, match.end())
        )
        quoted = _QUOTING.search(text, 0, match.start() + 1)
        denied = _SUPPOSING.search(before) or _COUNTS_NONE.match(text, match.end())
        if not (in_passing or quoted or denied):
            return True
    return False


def _first_mode(text: str, fits: Callable[[Mode], bool]) -> Mode | None:
    fitting = filter(fits, modes().values())
    return next((mode for mode in fitting if not _mentions(mode.unless, text)), None)


def _mentions(patterns: Patterns, text: str) -> bool:
    return any(pattern.search(text) for pattern in patterns)


def _matched(line: Line, text: str, tone: Tone) -> Clue | None:
    def proves(mode: Mode) -> bool:
        return _states(mode.signs + (mode.errors if tone >= Tone.ERROR else ()), text, tone)

    def suggests(mode: Mode) -> bool:
        hinted = tone > Tone.QUIET and _states(mode.hints, text, tone)
        return hinted or _states(mode.notices, text, Tone.QUIET)

    if tone > Tone.QUIET and (mode := _first_mode(text, proves)):
        return Clue(line, Weight.SIGN, mode)
    mode = _first_mode(text, suggests)
    if mode:
        return Clue(line, Weight.HINT, mode)
    return None


def _guessed(line: Line, text: str, key: Callable[[Mode], Patterns]) -> Clue | None:
    mode = _first_mode(text, lambda mode: _mentions(key(mode), text))
    return Clue(line, Weight.HINT, mode) if mode else None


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


def clue_in(line: Line, continues: bool = False) -> Clue | None:
    """`continues`: an exception stands just above, and this may be more of its message."""
    line = _shortened(line)
    text = line.text.lower()
    tone = _tone(line.text, text, continues)
    code = _OUR_CODE.search(text) if tone > Tone.QUIET else None
    if code and (ours := mode_of_code(code[1])):
        if code[1] in ours.codes:
            return Clue(line, Weight.CODE, ours)
        return _matched(line, text, tone) or Clue(line, Weight.VAGUE_CODE, ours)
    if _CODE.search(text):
        if tone > Tone.QUIET:
            return _guessed(line, text, lambda mode: mode.frames)
        return None
    if _SURVIVED.search(text):
        return None
    clue = _matched(line, text, tone)
    if clue or tone < Tone.ERROR or _QUOTING.search(text):
        return clue
    guess = _guessed(line, text, lambda mode: mode.topics) if tone == Tone.EXCEPTION else None
    return guess or _unexplained(line, text)
