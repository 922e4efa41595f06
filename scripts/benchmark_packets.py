"""The speed of the packet interceptor, as ratios from one run: python scripts/benchmark_packets.py

One TCP flow crosses the router for a second at a time, in each of four set-ups, which take turns.
"""

import multiprocessing
import os
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from netfilterqueue import NetfilterQueue

from fedwitness.network.namespaces import gain_namespace_rights

REPEATS, SECONDS, CLIENTS = 7, 1.0, 100
_PIECE = bytes(2**18)

if __name__ == "__main__":
    gain_namespace_rights()  # Before NumPy starts its threads.

from fedwitness.attacks.base import Attack, Context  # noqa: E402
from fedwitness.attacks.campaign import Campaign  # noqa: E402
from fedwitness.attacks.on_traffic import Ends, TrafficAttack  # noqa: E402
from fedwitness.interceptor.actions import Action, Forward  # noqa: E402
from fedwitness.interceptor.packets.queues import overflows  # noqa: E402
from fedwitness.interceptor.packets.router import Router  # noqa: E402
from fedwitness.interceptor.packets.rules import Layout  # noqa: E402
from fedwitness.interceptor.taps import Chunk  # noqa: E402
from fedwitness.network.routed import PORTS, SUBNETS, RoutedNetwork  # noqa: E402

ADDRESSES = {"server": SUBNETS["server"][1]} | {f"client-{n}": SUBNETS["clients"][n + 1] for n in range(CLIENTS)}
VICTIMS = tuple(f"client-{n}" for n in range(0, CLIENTS, 10))
_FORK = multiprocessing.get_context("fork")


@dataclass
class Reader(Attack):
    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        return Forward()


def product(network: RoutedNetwork) -> Router:
    """With an attack that reads every tenth client's uploads, by the way that a run's attacks take."""
    campaign = Campaign(0, "reader", Reader(), VICTIMS, 1, 1, "upload", 0, {})
    attack = TrafficAttack(
        campaign, Ends("server", ADDRESSES.keys() - {"server"}, set()), lambda: 1, lambda *_, **__: None
    )
    return network.router.call(lambda: Router(Layout(ADDRESSES, PORTS, network.interfaces), attack.taps))


def bare_loop(network: RoutedNetwork, number: int) -> Callable[[], None]:
    queue = network.router.call(NetfilterQueue)
    queue.bind(number, lambda packet: packet.accept(), max_len=2**16, sock_len=2**22)
    return queue.run


def megabytes_per_second(setup: str) -> tuple[float, int]:
    """With the number of packets that overflowed."""
    with closing(RoutedNetwork()) as network, network.listen("clients", PORTS[0]) as listener:
        loops: list[Callable[[], None]] = []
        if setup != "no queue":
            router = product(network)
            network.install(router.firewall)
            loops = [router.serve]
        if setup == "bare loop":  # Under the same rules, so that it too is spared the acknowledgements.
            router.close()
            loops = [bare_loop(network, number) for number in range(len(network.interfaces))]

        def send() -> None:
            with listener.accept()[0] as sock:
                while True:
                    sock.sendall(_PIECE)

        processes = [_FORK.Process(target=job, daemon=True) for job in (*loops, send)]
        for process in processes:
            process.start()
        holder = ADDRESSES["client-99" if setup == "unselected" else VICTIMS[0]]
        with network.connect(ADDRESSES["server"], (str(holder), PORTS[0]), 30) as sock:
            _receive(sock, SECONDS / 4)
            speed = _receive(sock, SECONDS)
            lost = network.router.call(overflows)
            for process in processes:
                process.kill()
                process.join()
    return speed / 1e6, lost


def _receive(sock: socket.socket, seconds: float) -> float:
    buffer, total, started = bytearray(len(_PIECE)), 0, time.monotonic()
    while (spent := time.monotonic() - started) < seconds:
        total += sock.recv_into(buffer)
    return total / spent


def main() -> None:
    speeds: dict[str, list[float]] = defaultdict(list)
    overflowed = 0
    for _ in range(REPEATS):
        for setup in "no queue", "unselected", "bare loop", "selected":
            speed, lost = megabytes_per_second(setup)
            speeds[setup].append(speed)
            overflowed += lost
    print("| Traffic | MB/s | Against | MB/s | Ratio |\n|---|---|---|---|---|")
    for ours, base in ("unselected", "no queue"), ("selected", "bare loop"):
        ratios = [one / other for one, other in zip(speeds[ours], speeds[base], strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        cells = (f"{name} | {statistics.median(speeds[name]):.0f}" for name in (ours, base))
        print(f"| {' | '.join([*cells, spread])} |")
    print(f"\n{overflowed} packets overflowed. The load average is {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    main()
