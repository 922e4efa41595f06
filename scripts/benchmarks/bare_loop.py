"""FedAvg on two forked workers, with no ledger and no network: bare_loop.py WORKLOAD DATA FIRST_MODEL RESULT"""

import gc
import json
import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from workloads import PER_ROUND, WORKLOADS, count_right, first_weights, model_of, split, train


def main(name: str, data: str, first_model: str, result: str) -> None:
    with ThreadPoolExecutor(1) as background:
        background.map(split, [data, data], ["train", "t10k"])
        model_of(name)
    work, weights, rng, seconds = WORKLOADS[name], first_weights(first_model), np.random.default_rng(0), []
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for round_id in range(work.rounds):
            started, cohort = time.monotonic(), rng.choice(work.clients, PER_ROUND, replace=False)
            models = pool.starmap(train, [(name, data, weights, int(client), round_id) for client in cohort], 1)
            weights = [np.mean(tensors, axis=0) for tensors in zip(*models, strict=True)]
            right = pool.starmap(count_right, [(name, data, weights, first, first + 5000) for first in (0, 5000)])
            seconds.append(time.monotonic() - started)
    Path(result).write_text(json.dumps({"accuracy": sum(right) / 10_000, "rounds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
