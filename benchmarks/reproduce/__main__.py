"""python -m benchmarks.reproduce CORPORA"""

import argparse
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.reproduce.experiments import run_arabic_experiments, run_english_experiments
from benchmarks.reproduce.page import write_page


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Reproduce both papers' experiments, and write docs/papers.md."
    )
    parser.add_argument("corpora", type=Path, help="the directory of public corpora")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    arguments = parser.parse_args()
    segmentation_results, english_results = run_english_experiments(arguments.corpora)
    write_page(
        arguments.docs, segmentation_results, english_results, run_arabic_experiments(arguments.corpora)
    )
    print(f"Wrote {arguments.docs / 'papers.md'}.")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
