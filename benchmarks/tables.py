"""Markdown tables, printed as they are measured."""

import math


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def figure(value):
    """To three digits at least, and never with an exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"
