"""What a container image's name says about its content."""

import re
from dataclasses import dataclass

from common.engines.table import ENGINES

_NAME = re.compile(
    r"(?:\w+://)?(?:[^/#]*[.:][^/#]*[/#])?(?P<repository>[^:@]*)(?::(?P<tag>[^@]*))?(?P<digest>@.*)?",
    re.S,
)
_WITHOUT_ENGINE = re.compile(
    r"(library/)?(python|ubuntu|debian)|nvidia/(cuda|pytorch)|pytorch/pytorch"
)


@dataclass(frozen=True)
class Image:
    repository: str
    tag: str
    has_digest: bool

    @classmethod
    def parse(cls, text: str) -> "Image":
        match = _NAME.fullmatch(text)
        if match is None or text.startswith(("/", "./")) or text.endswith((".sif", ".sqsh")):
            return cls(text, "", has_digest=True)
        return cls(match["repository"], match["tag"] or "", bool(match["digest"]))

    @property
    def engine(self) -> str | None:
        """The serving engine whose makers publish it."""
        named = (name for name, e in ENGINES.items() if re.fullmatch(e.images, self.repository))
        if not self.repository:
            return None
        return next(named, None)

    @property
    def is_known(self) -> bool:
        """Whether its name tells which serving engine it holds, if any."""
        return bool(self.engine or _WITHOUT_ENGINE.fullmatch(self.repository))

    @property
    def version(self) -> tuple[int, ...]:
        match = re.match(r"v?([0-9]{1,6})\.([0-9]{1,6})", self.tag)
        if not match:
            return ()
        return (int(match[1]), int(match[2]))

    @property
    def is_a_release(self) -> bool:
        """Whether it is a digest or a maker's numbered release. A team may push any tag again."""
        return self.has_digest or (self.is_known and bool(self.version))

    @property
    def floats(self) -> bool:
        """Whether the name may stand for another image tomorrow."""
        return not self.has_digest and self.tag in ("", "latest", "nightly", "main", "dev")
