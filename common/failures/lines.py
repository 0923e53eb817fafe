"""What one line of a log says: which failure it shows, if any, and how surely."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from .catalogue import Mode, Patterns, mode_of_code, modes_and_variants
from .sieve import Line

_KEPT_CHARACTERS = 1200
_CONTEXT_CHARACTERS = 120

# The first log level on a line. Prefixes nest, and the outermost decides.
_LEVEL = re.compile(
    r"(?P<quiet>\b(INFO|DEBUG|TRACE|NOTICE|WARNING|(?<!NCCL )WARN)\b(?![=_])|\w*Warning:"
    r"|(?<!\w)[IW]\d{4} \d\d:|\[[IW](\d* |\])"
    r"|(?i:(?<![\w.])(warning|note|hint|tip)[:\[]|\[(info|debug|warn|warning)\]"
    r"|level\W{1,4}(info|debug|warn)))"
    r"|\b(ERROR|FATAL|CRITICAL)\b|\berror[:\[]|\w(Error|Exception):"
)
_EXCEPTION = re.compile(
    r"(?<![\w.])[\w.]*[a-zA-Z](Error|Exception|Interrupt)(: |:?$)|\berror\["
    r"|(?<![A-Za-z] )\bException: (?!Traceback)"
)
# Slurm, pyxis, Apptainer, pydantic and TensorRT-LLM report errors without an exception's name.
_REPORTED_ERROR = re.compile(
    r"\b(s[a-z]+|slurm\S+|pyxis): (error|fatal): |FATAL:|^(\S+ ){0,6}(Error|ERROR):|Value error, "
    r"|\[(E|ERROR)\] |\[[EF]\d* \d|\"error\": ?[\"{]"
)
# A programming error may name any subject, so the subject says nothing about the cause.
_PROGRAMMING_ERROR = re.compile(r"\b(Type|Attribute|Name|Index|UnboundLocal|Syntax)Error")
# Words of failure, except in a path, a setting or a count of zero.
_ERROR_WORD = re.compile(
    r"(?<![\w./-])(?<!\b0 )(?<!\bno )(error|exception|fatal|critical|failed|failure|cannot|unable)"
    r"\b(?![=.]\w|['\"]?: (0|none|null|false)\b)|error\(|nccl warn|what\(\):|\[e\d* |\be\d{4} \d"
    r"|core dumped|segmentation fault|command not found"
)
_OUR_CODE = re.compile(r"(?:^|[\s:\]])error\[([a-z-]+)\]: ")
_RANK = re.compile(r"\[(?:rank ?|default)(\d+)\]|Worker_(?:\w+_)?TP(\d+)| TP(\d+)\]|^ *(\d+): ")

# Source code, as a traceback or `set -x` prints it.
_SOURCE_CODE = re.compile(
    r"""(^|[\]):] |  )\s*(raise \w|except[ :]|(el)?if .*:$|print\(|logg(er|ing)\.\w+\(|\#\s|f["']"""
    r"""|file "|(from \S+ )?import \w+$|def \w+\(|class \w+[(:])|^".*",?\)*$"""
    r"|^\++ |^│.*\d+ [│ ]|::test_\w+|\w = \w+(_dict|_mapping)\[|\b(grep|echo) [-\"']"
)
# What a model was asked, or answered.
_QUOTING = re.compile(
    r"""\b(prompt|content|text|question|answer|response|completion|instruction|user|assistant)"""
    r"""( ?#?\d+)?["']? ?[:=] ?\[?["']|^(prompt|question|answer|user|assistant)( ?#?\d+)?: """
)
# The program says that it goes on.
_SURVIVED = re.compile(
    r"\b(retrying|will retry|trying (again|port|another|next)|(fall(ing|s)?|fell) back"
    r"|ignor(ed|ing)|ignore import|will ignore|optional (dep|mod|pack)\w+"
    r"|skipping|continuing|recovered|harmless|non-fatal)\b"
)
# Advice or denial before a match, in its sentence. After the match, real errors give advice too.
_HYPOTHETICAL_BEFORE = re.compile(
    r"\b(avoid\w*|prevent\w*|in case|if|unless|may|might|could cause|can (cause|lead)|would|risk"
    r"|caught(?= \S*$)|handled|check(ing|ed)? for|watch(ing)? for|retr(y|ies) on"
    r"|(no|(?<![\w.=:] )(?<![\w.=:])0|zero|without|never)(?=( \w+)? $))\b((?![.!:] ).)*$"
)
# After a match: `oom_kill events: 0`.
_COUNT_OF_ZERO = re.compile(
    r"(?! reason=)[\w ]{0,16}['\"]? ?[:=] ?(0|false|none|no)\b(?![.\d]| \w)"
)
_HYPOTHETICAL_AFTER = re.compile(
    r"((?![.!:] ).){0,60}\b(would|will|may|might|(dis|en)abled|handler|guard)\b"
)
# What a process says because another, or an inner call, has failed.
_ECHO = re.compile(
    r"engine ?(core|process).*(fail|died|fatal)|enginedead|engine(generate)?error|workerproc"
    r"|childfailed|signalexception|calledprocesserror|keyboardinterrupt|cancellederror"
    r"|connection ?(reset|closed|refused)|broken ?pipe|nccl|distbackenderror|distnetworkerror"
    r"|rpc call to \w+ timed out|(?<!\w)timeouterror:?$|runtimeerror: cancelled"
    r"|event loop is closed|srun: |slurmstepd: |elastic[./]|error\(s\) in loading|traceback \(most"
    r"|validation errors? for \w+$|device-side assert|cublas_status_execution_failed"
)


class Weight(IntEnum):
    """How much a line proves, from most to least."""

    CODE = 0
    """One of our steps names the cause."""
    SIGN = 1
    """A pattern proves the cause."""
    HINT = 2
    """It shows a cause only if nothing else explains it."""
    VAGUE_CODE = 3
    """One of our steps says what failed, but not why."""
    EXCEPTION = 4
    """An exception that no mode knows."""
    ERROR = 5
    """Any other line that speaks of a failure."""
    ECHO = 6
    """A failure that only follows from another."""


@dataclass(frozen=True)
class Clue:
    """A line that says something about a failure."""

    line: Line
    weight: Weight
    mode: Mode | None = None

    @property
    def rank(self) -> int | None:
        """The rank that printed the line, if its prefix tells."""
        match = _RANK.search(self.line.text)
        if match is None:
            return None
        return int(match[match.lastindex or 0])


class Severity(IntEnum):
    """How grave a line sounds. The graver it is, the looser the patterns that may judge it."""

    QUIET = 0
    """Logged as a warning, or below."""
    PLAIN = 1
    ERROR = 2
    EXCEPTION = 3


def _severity(line: str, follows_exception: bool) -> Severity:
    level = _LEVEL.search(line)
    if level and level["quiet"]:
        return Severity.QUIET
    if _EXCEPTION.search(line) or _REPORTED_ERROR.search(line):
        if _PROGRAMMING_ERROR.search(line):
            return Severity.ERROR
        return Severity.EXCEPTION
    if follows_exception or _ERROR_WORD.search(line.lower()):
        return Severity.ERROR
    return Severity.PLAIN


def _is_only_mentioned(match: re.Match[str], severity: Severity) -> bool:
    """Whether the matched words are advice, a denial or a quotation, and so did not happen."""
    text = match.string
    before = text[max(match.start() - _CONTEXT_CHARACTERS, 0) : match.start()]
    if _QUOTING.search(text, 0, match.start() + 1):
        return True
    if _HYPOTHETICAL_BEFORE.search(before) or _COUNT_OF_ZERO.match(text, match.end()):
        return True
    if severity != Severity.PLAIN:
        return False
    in_quotes = before.endswith(('"', "'", "`"))
    return in_quotes or bool(_HYPOTHETICAL_AFTER.match(text, match.end()))


def _reports(patterns: Patterns, text: str, severity: Severity) -> bool:
    """Whether the line says that what a pattern describes has happened."""
    for pattern in patterns:
        match = pattern.search(text)
        if match and not _is_only_mentioned(match, severity):
            return True
    return False


def _mentions(patterns: Patterns, text: str) -> bool:
    return any(pattern.search(text) for pattern in patterns)


def _proves(mode: Mode, text: str, severity: Severity) -> bool:
    if severity == Severity.QUIET:
        return False
    if severity >= Severity.ERROR and _reports(mode.errors, text, severity):
        return True
    return _reports(mode.signs, text, severity)


def _suggests(mode: Mode, text: str, severity: Severity) -> bool:
    if severity > Severity.QUIET and _reports(mode.hints, text, severity):
        return True
    return _reports(mode.notices, text, Severity.QUIET)


def _by_message(line: Line, text: str, severity: Severity) -> Clue | None:
    """The first mode that the line proves, or else the first that it suggests."""
    for weight, fits in ((Weight.SIGN, _proves), (Weight.HINT, _suggests)):
        for mode in modes_and_variants():
            if fits(mode, text, severity) and not _mentions(mode.unless, text):
                return Clue(line, weight, mode)
    return None


def _first_hint(line: Line, text: str, fits: Callable[[Mode], bool]) -> Clue | None:
    """A hint at the first mode that fits, and that the line does not rule out."""
    for mode in modes_and_variants():
        if fits(mode) and not _mentions(mode.unless, text):
            return Clue(line, Weight.HINT, mode)
    return None


def _by_frame(line: Line, text: str) -> Clue | None:
    return _first_hint(line, text, lambda mode: _mentions(mode.frames, text))


def _by_passage(line: Line, text: str, above: Sequence[str]) -> Clue | None:
    """The mode that an error shows only together with the lines above it, such as its frames."""
    passage = " ".join([*(earlier[-_CONTEXT_CHARACTERS * 2 :] for earlier in above), text]).lower()
    return _first_hint(line, text, lambda mode: _mentions(mode.passages, passage))


def _by_topic(line: Line, text: str) -> Clue | None:
    return _first_hint(line, text, lambda mode: _mentions(mode.topics, text))


def _by_our_code(line: Line, text: str, severity: Severity) -> Clue | None:
    """The clue in a step's own `error[code]`. A vague code gives way to the rest of its line."""
    match = _OUR_CODE.search(text)
    if match is None or severity == Severity.QUIET:
        return None
    mode = mode_of_code(match[1])
    if mode is None:
        return None
    if match[1] in mode.codes:
        return Clue(line, Weight.CODE, mode)
    return _by_message(line, text, severity) or Clue(line, Weight.VAGUE_CODE, mode)


def _unexplained(line: Line, text: str) -> Clue:
    if _ECHO.search(text):
        return Clue(line, Weight.ECHO)
    if _EXCEPTION.search(line.text):
        return Clue(line, Weight.EXCEPTION)
    return Clue(line, Weight.ERROR)


def _shortened(line: Line) -> Line:
    """Cut a very long line down to its start, and to its first later exception or else its end.

    An error either starts such a line, or is glued to the end of other output.
    """
    text, kept = line.text, _KEPT_CHARACTERS
    if len(text) <= 2 * kept:
        return line
    start = len(text) - kept
    exception = _EXCEPTION.search(text, kept - 100)
    if exception:
        start = min(exception.start(), start)
    return Line(line.number, f"{text[:kept]} … {text[start : start + kept]}")


def clue_in(line: Line, follows_exception: bool = False, above: Sequence[str] = ()) -> Clue | None:
    """What the line says about a failure, if anything.

    With `follows_exception`, an exception stands just above, and this may be more of its message.
    `above` holds the last few lines before it that the sieve let through.
    """
    line = _shortened(line)
    text = line.text.lower()
    severity = _severity(line.text, follows_exception)
    clue = _by_our_code(line, text, severity)
    if clue:
        return clue
    if severity == Severity.QUIET and _QUOTING.search(text, 0, _CONTEXT_CHARACTERS):
        # A logged request.
        return None
    if _SOURCE_CODE.search(text):
        if severity == Severity.QUIET:
            return None
        return _by_frame(line, text)
    if _SURVIVED.search(text):
        return None
    clue = _by_message(line, text, severity)
    is_proved = clue is not None and clue.weight == Weight.SIGN
    if is_proved or severity < Severity.ERROR or _QUOTING.search(text):
        return clue
    clue = _by_passage(line, text, above) or clue
    if clue is None and severity == Severity.EXCEPTION:
        clue = _by_topic(line, text)
    return clue or _unexplained(line, text)
