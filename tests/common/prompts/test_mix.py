"""A mix's list, and each source's share of the prompts."""

import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.prompts.mix import MixEntry, parse_mix, quotas


def entries(*shares):
    return [MixEntry(source=str(number), **share) for number, share in enumerate(shares)]


@pytest.mark.parametrize(
    ("shares", "sizes", "total", "expected"),
    [
        ([{"weight": 3}, {"weight": 1}], [500, 500], 40, [30, 10]),
        ([{"weight": 0.3}, {"weight": 0.1}], [500, 500], 80, [60, 20]),
        ([{"weight": 3}, {}], [500, 500], 40, [30, 10]),
        # With no weights, it is a sample of all rows together.
        ([{}, {}], [900, 100], 50, [45, 5]),
        ([{}, {}], [900, 100], None, [900, 100]),
        # With no total, the scarcest source ends the mix.
        ([{"weight": 3}, {"weight": 1}], [60, 500], None, [60, 20]),
        # With one, the others make up for it.
        ([{"weight": 3}, {"weight": 1}], [10, 500], 40, [10, 30]),
        ([{"weight": 3}, {"weight": 1}, {"count": 20}], [500, 500, 500], 60, [30, 10, 20]),
        ([{"count": 30}, {"count": 10}], [500, 5], None, [30, 5]),
        ([{"count": 30}, {"count": 10}], [500, 500], 20, [15, 5]),
        ([{"weight": 1}, {"weight": 1}], [0, 7], None, [0, 7]),
    ],
)
def test_each_source_gives_its_share(shares, sizes, total, expected):
    assert quotas(entries(*shares), sizes, total) == expected


@given(
    st.lists(st.tuples(st.integers(1, 1000), st.integers(0, 30)), min_size=1, max_size=5),
    st.integers(1, 100),
)
def test_shares_are_those_of_handing_out_one_prompt_at_a_time(sources, total):
    due = sorted(
        (Fraction(2 * k + 1, weight), number)
        for number, (weight, size) in enumerate(sources)
        for k in range(size)
    )
    expected = [[number for _, number in due[:total]].count(n) for n in range(len(sources))]
    mix = entries(*({"weight": weight} for weight, _ in sources))
    assert quotas(mix, [size for _, size in sources], total) == expected


def test_sources_are_named_after_their_paths_and_never_alike():
    mix = parse_mix(json.dumps(["a/train.jsonl", "b/train.jsonl", {"source": "logs/"}]))
    assert [entry.name for entry in mix] == ["train.jsonl", "train.jsonl (2)", "logs"]


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([], "from 1 to 256 sources"),
        (["a", {"source": "b", "wieght": 2}], "entry 2 .* 'wieght'; did you mean weight"),
        ([{"weight": 2}], "entry 1 .*`source` is missing"),
        ([{"source": "a", "weight": 0}], "`weight` must be greater than 0"),
        ([{"source": "a", "weight": "3:1"}], "`weight` must be a valid number"),
        ([{"source": "a", "weight": 1, "count": 5}], "both a weight and a count"),
        ([{"source": "a", "name": "x"}, {"source": "b", "name": "x"}], "2 entries .* name 'x'"),
        ([["a"]], "must be a source, or a mapping"),
    ],
)
def test_a_faulty_list_names_the_entry_and_the_cause(items, cause):
    with pytest.raises(ValueError, match=cause):
        parse_mix(json.dumps(items))
