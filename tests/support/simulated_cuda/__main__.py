"""Runs an adaptgrit command line on a simulated card: python -m tests.support.simulated_cuda l4 train ..."""

import argparse
import sys

from tests.support.simulated_cuda import CARDS, install


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.simulated_cuda", description=__doc__)
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("words", nargs=argparse.REMAINDER, help="what would follow `adaptgrit`")
    arguments = parser.parse_args()
    install(arguments.card)
    from adaptgrit.cli.main import run_command

    sys.exit(run_command(arguments.words))


if __name__ == "__main__":
    main()
