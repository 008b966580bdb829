"""python -m benchmarks.accuracy SETS CORPORA PEER [--large RECIPE]"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.accuracy.calls import POPULATIONS, measure_calls
from benchmarks.accuracy.new_phone import measure_new_phone
from benchmarks.accuracy.page import write_page
from benchmarks.accuracy.sets import FOLDS, WHOLE_CALL, score_set


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure error rates, and write docs/accuracy.md.")
    parser.add_argument("sets", type=Path, help="the directory of rendered benchmark sets")
    parser.add_argument("corpora", type=Path, help="the directory of public corpora")
    parser.add_argument("peer", type=Path, help="the directory of CAM++'s scores on the sets")
    parser.add_argument("--large", type=Path, help="a fitted recipe that adds CAM++ to `default`")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    arguments = parser.parse_args()
    folds_by_set = {name: [arguments.sets / fold for fold in folds] for name, folds in FOLDS.items()}
    if missing_folds := [fold for folds in folds_by_set.values() for fold in folds if not fold.is_dir()]:
        parser.error(f"{missing_folds[0]}: no such directory. Render all the benchmark sets first.")
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        set_futures = {
            name: pool.submit(score_set, name, folds, arguments.peer, arguments.large)
            for name, folds in folds_by_set.items()
        }
        call_futures = {name: pool.submit(measure_calls, arguments.corpora, name) for name in POPULATIONS}
        new_phone_future = pool.submit(
            measure_new_phone, folds_by_set[WHOLE_CALL], arguments.corpora / "bank-calls-dev"
        )
        write_page(
            arguments.docs,
            {name: future.result() for name, future in set_futures.items()},
            {name: future.result() for name, future in call_futures.items()},
            new_phone_future.result(),
        )
    print(f"Wrote {arguments.docs / 'accuracy.md'}.")


if __name__ == "__main__":
    main()
