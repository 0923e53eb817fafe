"""Which prompts are held out, in a mix and in a run that has grown."""

import random

from hypothesis import given
from hypothesis import strategies as st

from common.formats.seen import SeenPrompts
from common.samples.batch import Origin, SampleIndex
from common.training.split import split


def index_of(batches):
    """Each batch gives the number of prompts of each source."""
    index, draw = SampleIndex([], [], []), random.Random(0)
    for batch, counts in enumerate(batches):
        for source, count in enumerate(counts):
            for _ in range(count):
                index.add(1, 1, draw.getrandbits(63), Origin(str(source), batch))
    return index


@given(st.lists(st.tuples(st.integers(3, 200), st.integers(0, 200)), min_size=2, max_size=4))
def test_growth_leaves_every_prompt_on_its_side(batches):
    before = split(index_of(batches[:-1]), 0.05, SeenPrompts())
    after, known = split(index_of(batches), 0.05, SeenPrompts()), sum(map(sum, batches[:-1]))
    for side in ("training", "validation", "reserved"):
        assert [n for n in getattr(after, side) if n < known] == getattr(before, side)


def test_a_grown_run_holds_out_its_share_of_all():
    samples = split(index_of([[100], [300]]), 0.05, SeenPrompts())
    assert (len(samples.validation), len(samples.reserved)) == (10, 10)


def test_a_small_source_has_enough_held_out_for_a_figure_of_its_own():
    index = index_of([[99_000, 1000, 3]])
    sources = [index.origins[n].source for n in split(index, 0.05, SeenPrompts()).validation]
    assert [sources.count(source) for source in "012"] == [253, 16, 1]
