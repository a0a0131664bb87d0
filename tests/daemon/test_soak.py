import json
import subprocess
import sys

import pytest
from soak.run import soak
from support import programs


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


@pytest.mark.slow
def test_no_daemon_dies_of_freezes_and_outages():
    programs.require_namespaces()
    command = [sys.executable, "-m", "soak.outages", "--faults=4"]
    result = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, env=programs.with_test_support()
    )
    report = json.loads(result.stdout)
    assert report["loads that failed"]
    assert not report["later pulls that failed"]
    assert report["connections gained"] <= 0
