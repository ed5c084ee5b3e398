import os
import subprocess
import sys

import pytest


@pytest.fixture
def two_ranks(tmp_path, request):
    """Runs `function(rank, store)` of a test module in two new processes."""

    def run(function):
        call = f"from {function.__module__} import {function.__name__} as run; import sys; "
        call += "run(int(sys.argv[1]), sys.argv[2])"
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", call, str(rank), tmp_path / "store"],
                cwd=request.config.rootpath,
                env=environment,
            )
            for rank in range(2)
        ]
        try:
            assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()

    return run
