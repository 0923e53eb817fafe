"""An `inline` command whose values reach the shell through variables, never as code."""

import re
from collections.abc import Iterator

_PATH = re.compile(r"(?<![\w./}-])(/scratchspace|/hf-local/?)(?:(?<=/)|(?![\w.-]))")
_PREFIX = "DRAFTLINE_VALUE_"

_SUBSTITUTIONS = r"\\.|\$\(\(|\$\(|`"
_HERE = r"""<<-? *(?P<quote>['"\\]?)(?P<end>\w+)['"]?"""
_CODE = rf"""{_SUBSTITUTIONS}|<<<|{_HERE}|\$'|\(\(|['"()\n]|(?<![^\s;])#"""
# For each construct that can be open: the tokens that matter inside it, and the one that ends it.
_CONSTRUCTS = {
    "": (_CODE, None),
    "(": (_CODE, ")"),
    "$(": (_CODE, ")"),
    "`": (_CODE, "`"),
    "((": (r"\)\)|\(", "))"),
    "$((": (r"\)\)|\(", "))"),
    "term": (r"[()]", ")"),
    '"': (rf'{_SUBSTITUTIONS}|"', '"'),
    "'": ("'", "'"),
    "$'": (r"\\.|'", "'"),
    "#": (r"(?=\n)", ""),
}
_ARITHMETIC = ("((", "$((", "term")
_DOCUMENT, _LITERAL_DOCUMENT = "<<", "<<'"


class _Quotes:
    """Follows the shell's quoting, to know how a variable must be written at a point."""

    def __init__(self) -> None:
        self._open = [""]
        self._documents: list[tuple[str, str]] = []
        """Here-documents that have been announced and have not ended: their kind and last line."""

    @property
    def inside(self) -> str:
        return self._open[-1]

    def read(self, code: str) -> None:
        at = 0
        while match := re.compile(self._tokens(), re.S).search(code, at):
            self._take(match)
            at = match.end()

    def _tokens(self) -> str:
        if self.inside in _CONSTRUCTS:
            return _CONSTRUCTS[self.inside][0]
        end = rf"(?<=\n)\t*{self._documents[0][1]}(?=\n)"
        if self.inside == _DOCUMENT:
            return f"{end}|{_SUBSTITUTIONS}"
        return end

    def _take(self, match: re.Match[str]) -> None:
        token, in_document = match[0], self.inside not in _CONSTRUCTS
        if in_document and token.strip() == self._documents[0][1]:
            self._open.pop()
            self._documents.pop(0)
        elif not in_document and token == _CONSTRUCTS[self.inside][1]:
            self._open.pop()
        elif match.groupdict().get("end"):
            kind = _DOCUMENT
            if match["quote"]:
                kind = _LITERAL_DOCUMENT
            self._documents.append((kind, match["end"]))
        elif token == "\n" and self._documents and _DOCUMENT not in self._open:
            self._open.append(self._documents[0][0])
        elif token in _CONSTRUCTS:
            self._open.append("term" if self.inside in _ARITHMETIC else token)

    def variable(self, name: str) -> str:
        if self.inside in ('"', _DOCUMENT, *_ARITHMETIC):
            return f"${{{name}}}"
        quoted = f'"${{{name}}}"'
        if self.inside in ("'", "$'"):
            return f"'{quoted}{self.inside}"
        return quoted


def _walk(pieces: list[str]) -> Iterator[tuple[str, str | None, _Quotes]]:
    """Each stretch of code, the value that follows it, and the quoting at that value."""
    # A well-known path becomes a value too: the folder behind it may hold any character.
    split = (_PATH.split(piece) if at % 2 == 0 else [piece] for at, piece in enumerate(pieces))
    parts, quotes = [part for parts in split for part in parts], _Quotes()
    for code, value in zip(parts[::2], [*parts[1::2], None], strict=True):
        quotes.read(code)
        yield code, value, quotes


def inline_faults(pieces: list[str]) -> Iterator[tuple[str, str]]:
    """Values that cannot stand where they do: why not, and what to write."""
    for _, value, quotes in _walk(pieces):
        if value is not None and quotes.inside == _LITERAL_DOCUMENT:
            yield (
                f"{value!r} cannot reach a here-document whose end marker is quoted",
                "pass it as an argument, or through `environment`",
            )
        elif value and quotes.inside in _ARITHMETIC and not re.fullmatch(r"-?[0-9]+", value):
            yield f"shell arithmetic would run {value!r} as code", "give a whole number"


def inline_command(pieces: list[str]) -> tuple[str, dict[str, str]]:
    """`pieces` are code and values in turn. Gives the code, and the variables that it reads."""
    command = ""
    names: dict[str, str] = {}
    for code, value, quotes in _walk(pieces):
        command += code
        if value is not None:
            command += quotes.variable(names.setdefault(value, f"{_PREFIX}{len(names)}"))
    return command, {name: value for value, name in names.items()}
