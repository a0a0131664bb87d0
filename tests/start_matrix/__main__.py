"""Prints the table, or writes it to docs/models.md."""

import argparse
import sys

from . import table
from .cards import CARDS
from .models import MODELS
from .results import Crashed
from .runner import run_card


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m start_matrix", description=__doc__)
    parser.add_argument("names", nargs="*", help="rows of the table (default: all)")
    parser.add_argument("--card", choices=CARDS, help="one column (default: all)")
    parser.add_argument("--write", action="store_true", help="update docs/models.md")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in MODELS:
            parser.error(f"there is no model {name}. Choose from {', '.join(MODELS)}")
    if arguments.write and (arguments.names or arguments.card):
        parser.error("--write needs the whole matrix")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    models = [MODELS[name] for name in arguments.names or MODELS]
    cards = [CARDS[arguments.card]] if arguments.card else CARDS.values()

    matrix = {}
    crashes = 0
    for card in cards:
        column = run_card(card, models)
        if isinstance(column, Crashed):
            sys.exit(f"{card.arch} crashed:\n{column.details}")
        matrix[card] = column.results
        for name, result in column.results.items():
            if isinstance(result, Crashed):
                print(f"{name} on {card.arch} crashed:\n{result.details}", file=sys.stderr)
                crashes += 1

    rendered = table.render(matrix)
    print(rendered)
    if crashes:
        sys.exit(f"{crashes} starts crashed")
    if arguments.write:
        table.write(rendered)


if __name__ == "__main__":
    main()
