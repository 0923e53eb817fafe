"""An `inline` command whose values reach the shell through variables, never as code."""

import re

_PATH = re.compile(r"(?<![\w./}-])(/scratchspace|/hf-local/?)(?:(?<=/)|(?![\w.-]))")
_PREFIX = "DRAFTLINE_VALUE_"


class _Quotes:
    """Follows the shell's quoting, to know how a variable must be written at a point."""

    def __init__(self) -> None:
        self._open: list[str] = []
        self._document_end: str | None = None

    def read(self, code: str) -> None:
        for token in re.findall(r"(?s)\\.|\$\(|<<-? ?\w+\n|\n\s*\w+(?=\n)|(?<!\S)#[^\n]*|.", code):
            inside = self._open[-1] if self._open else ""
            if inside == "'":
                self._open = self._open[:-1] if "'" in token else self._open
            elif self._document_end:
                self._document_end = (
                    None if token.strip() == self._document_end else self._document_end
                )
            elif token.startswith("<<") and inside != '"':
                self._document_end = token.strip("<- \n")
            elif (inside, token[-1]) in (('"', '"'), ("$(", ")"), ("(", ")")) and token[0] != "\\":
                self._open.pop()
            elif token == "$(" or (inside != '"' and token in ("'", '"', "(")):
                self._open.append(token)

    def variable(self, name: str) -> str:
        inside = self._open[-1] if self._open else ""
        if inside == '"' or self._document_end:
            return f"${{{name}}}"
        return f"'\"${{{name}}}\"'" if inside == "'" else f'"${{{name}}}"'


def inline_command(pieces: list[str]) -> tuple[str, dict[str, str]]:
    """`pieces` are code and values in turn. Gives the code, and the variables that it reads."""
    # A well-known path becomes a value too: the folder behind it may hold any character.
    split = (_PATH.split(piece) if at % 2 == 0 else [piece] for at, piece in enumerate(pieces))
    pieces = [part for parts in split for part in parts]
    quotes, code = _Quotes(), ""
    names: dict[str, str] = {}
    for at, piece in enumerate(pieces):
        if at % 2 == 0:
            quotes.read(piece)
            code += piece
        else:
            code += quotes.variable(names.setdefault(piece, f"{_PREFIX}{len(names)}"))
    return code, {name: value for value, name in names.items()}
