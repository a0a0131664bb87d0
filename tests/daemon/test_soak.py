import pytest
from soak.run import soak


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_short_soak():
    report = soak(faults=30, seed=0)
    assert len(report["faults"]) == 6
    assert (
        report["loaded_bytes"]
        and report["failed_requests"]
        and report["survivor"]["copied_bytes"]["pull"]
    )
