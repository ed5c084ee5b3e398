"""Runs the distributed tests under `torchrun --nnodes 2`, on two new network namespaces.

They are joined by one virtual cable and to nothing else. It needs Linux, iproute2 and root.
"""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

ADDRESSES = "192.0.2.1", "192.0.2.2"  # reserved for examples, by RFC 5737


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def start(host: str, number: int) -> subprocess.Popen:
    torchrun = (
        f"-m torch.distributed.run --nnodes 2 --node-rank {number} --nproc-per-node 2 "
        f"--master-addr {ADDRESSES[0]} -m python_tests.distributed.on_ranks"
    )
    return subprocess.Popen(
        ["ip", "netns", "exec", host, sys.executable, *torchrun.split()],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"},
    )


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up then too
    hosts = [f"fastmine-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as cleanup:
        for host in hosts:
            ip(f"netns add {host}")
            cleanup.callback(ip, f"netns delete {host}")
        ip(f"link add cable netns {hosts[0]} type veth peer name cable netns {hosts[1]}")
        launchers = []
        for number, host in enumerate(hosts):
            ip(f"-n {host} address add {ADDRESSES[number]}/24 dev cable")
            ip(f"-n {host} link set cable up")
            ip(f"-n {host} link set lo up")
            launchers.append(cleanup.enter_context(start(host, number)))
            cleanup.callback(launchers[-1].terminate)
        failed = any(launcher.wait(timeout=600) for launcher in launchers)
        ip(f"-n {hosts[0]} -statistics link show cable")
    return failed


if __name__ == "__main__":
    sys.exit(main())
