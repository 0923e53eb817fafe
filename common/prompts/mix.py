"""A mix: `data` as a list of sources, and how many prompts each of them gives.

A step gets the list as JSON text, where it would otherwise get one path.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from ..errors import StepError, did_you_mean

MAX_SOURCES = 256
_LIST = re.compile(r'\s*\[\s*([\[\]{"]|null)')

_Text = Annotated[str, Field(min_length=1)]


class MixEntry(BaseModel):
    """One source of a mix."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    source: _Text
    name: str = ""
    weight: Annotated[float, Field(gt=0, strict=True)] | None = None
    count: Annotated[StrictInt, Field(ge=1)] | None = None
    column: _Text | None = None
    split: _Text | None = None


def is_mix(data: str) -> bool:
    return bool(_LIST.match(data))


def _entry(item: object) -> MixEntry:
    if isinstance(item, str):
        item = {"source": item}
    if not isinstance(item, dict):
        raise ValueError("must be a source, or a mapping with `source`")
    for key in item:
        if key not in MixEntry.model_fields:
            known = f"the keys are {', '.join(MixEntry.model_fields)}"
            advice = did_you_mean(key, MixEntry.model_fields, known)
            raise ValueError(f"has the unknown key {key[:40]!r}; {advice}")
    try:
        entry = MixEntry.model_validate({k: v for k, v in item.items() if v is not None})
    except ValidationError as failure:
        error = failure.errors()[0]
        reason = (
            error["msg"].replace("Input should", "must").replace("Field required", "is missing")
        )
        raise ValueError(f"has a fault: `{error['loc'][0]}` {reason}") from None
    if entry.weight and entry.count:
        raise ValueError("has both a weight and a count; keep one")
    return entry


def _named(entries: Sequence[MixEntry]) -> tuple[MixEntry, ...]:
    """A source with no name gets the last part of its path, with a number if that is taken."""
    taken = Counter(entry.name for entry in entries if entry.name)
    for name, count in taken.items():
        if count > 1:
            raise ValueError(f"{count} entries of the list have the name {name!r}")
    named = []
    for number, entry in enumerate(entries, 1):
        name = entry.name
        if not name:
            name = os.path.basename(os.path.normpath(entry.source))
            if name in taken:
                name = f"{name} ({number})"
            taken[name] += 1
        named.append(entry.model_copy(update={"name": name}))
    return tuple(named)


@cache
def parse_mix(data: str) -> tuple[MixEntry, ...]:
    """The entries of a list. A ValueError says what is wrong with it."""
    try:
        items = json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError("a list of sources must be valid JSON") from None
    if not 1 <= len(items) <= MAX_SOURCES:
        raise ValueError(f"a list must have from 1 to {MAX_SOURCES} sources")
    entries = []
    for number, item in enumerate(items, 1):
        try:
            entries.append(_entry(item))
        except ValueError as error:
            raise ValueError(f"entry {number} of the list {error}") from None
    return _named(entries)


def valid_data(data: str | None) -> str | None:
    """The validator of an option that takes one source or a list."""
    if data and is_mix(data):
        parse_mix(data)
    return data


def sources_of(data: str, split: str | None = None, column: str | None = None) -> list[MixEntry]:
    """The sources of a list, or the one that a string names. `split` and `column` are defaults."""
    if not is_mix(data):
        return [MixEntry(source=data, name=data, split=split, column=column)]
    try:
        entries = parse_mix(data)
    except ValueError as error:
        raise StepError("bad-argument", str(error)) from None
    return [
        entry.model_copy(update={"split": entry.split or split, "column": entry.column or column})
        for entry in entries
    ]


def in_words(data: str) -> str:
    """`data` for a message or a report."""
    return " + ".join(entry.name for entry in sources_of(data))


def paths_in(data: str) -> list[str]:
    """What `data` reads. A list with a fault reads nothing."""
    try:
        return [entry.source for entry in sources_of(data)]
    except StepError:
        return []


def with_path(data: str, old: str, new: str) -> str:
    """The list `data`, with the source `old` replaced by `new`."""
    items: list[Any] = json.loads(data)
    for number, item in enumerate(items):
        if item == old:
            items[number] = new
        elif isinstance(item, dict) and item["source"] == old:
            item["source"] = new
    return json.dumps(items)


def _apportion(total: int, weights: Sequence[Fraction], sizes: Sequence[int]) -> list[int]:
    """Share out `total` prompts by weight, with no source giving more than its size.

    This is Webster's method: the k-th prompt of a source is due at (k - 1/2) / weight, and those
    that are due first are taken. So a larger total never takes fewer from any source.
    """
    if total >= sum(sizes):
        return list(sizes)
    sources = [number for number, size in enumerate(sizes) if size]

    def due_by(moment: Fraction) -> list[int]:
        pairs = zip(weights, sizes, strict=True)
        return [min(int(moment * weight + Fraction(1, 2)), size) for weight, size in pairs]

    # Find a moment at which at most one more prompt of each source is missing.
    early, late = Fraction(0), max(sizes[number] / weights[number] for number in sources)
    while (late - early) * max(weights) > 1:
        middle = (early + late) / 2
        if sum(due_by(middle)) <= total:
            early = middle
        else:
            late = middle
    shares = due_by(early)
    while sum(shares) < total:
        open_sources = (number for number in sources if shares[number] < sizes[number])
        shares[min(open_sources, key=lambda n: (2 * shares[n] + 1) / weights[n])] += 1
    return shares


def scaled_down(counts: Sequence[int], total: int) -> list[int]:
    """At most `total` in all, in the proportions of `counts`."""
    return _apportion(total, [Fraction(count) for count in counts], counts)


def quotas(entries: Sequence[MixEntry], sizes: Sequence[int], total: int | None) -> list[int]:
    """How many prompts each source gives, if it holds `sizes` and the mix is to have `total`.

    Counts are met first. The other sources share the rest: by their weights, or by their sizes if
    none has a weight. With no total, they give the largest mix that keeps those proportions.
    """
    counted = [min(entry.count or 0, size) for entry, size in zip(entries, sizes, strict=True)]
    if total is not None and total <= sum(counted):
        return scaled_down(counted, total)

    has_weights = any(entry.weight for entry in entries)
    weights, available = [], []
    for entry, size in zip(entries, sizes, strict=True):
        if entry.count:
            size = 0
        available.append(size)
        if size and has_weights:
            weights.append(Fraction(str(entry.weight or 1)))
        else:
            weights.append(Fraction(size))
    if total is None:
        pairs = zip(available, weights, strict=True)
        scarcest = min((size / weight for size, weight in pairs if size), default=0)
        rest = int(scarcest * sum(weights))
    else:
        rest = total - sum(counted)
    shares = _apportion(rest, weights, available)
    return [count + share for count, share in zip(counted, shares, strict=True)]
