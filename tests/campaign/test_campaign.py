"""A few seeds of the fault campaign."""

import pytest

from tests.campaign.campaign import campaign


@pytest.mark.slurm
def test_runs_that_are_struck_and_resumed_end_as_an_undisturbed_one(cluster, tmp_path):
    results = list(campaign(tmp_path, range(4), workers=4))
    assert [result for result in results if result["wrong"]] == []
    assert all(result["faults"] for result in results)
