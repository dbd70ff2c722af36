"""The options that say how an image becomes a model's input, and what its classes are called."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import click

from symserve.cli.source import PATH
from symserve.preprocessing import ChannelOrder, Interpolation, Preprocessing


def _sides(text: str) -> object:
    if text.lower() == "none":
        return "none"
    try:
        sides = [int(part) for part in text.split(",")]
    except ValueError:
        raise ValueError("expected a number, or height and width as in 224,224") from None
    return sides if len(sides) > 1 else sides[0]


def _number(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{text!r} is not a number") from None


def _numbers(text: str) -> list[float]:
    return [_number(part) for part in text.strip("()[] ").split(",")]


def _choice(literal: object) -> click.Choice[str]:
    return click.Choice(get_args(literal), case_sensitive=False)


_OPTIONS = (
    click.option(
        "--resize",
        type=_sides,
        metavar="H,W|SHORTER|none",
        help="What an image is resized to.  [default: the input's size]",
    ),
    click.option("--longest", type=int, help="The most that its longer side may then be."),
    click.option("--crop", type=_sides, metavar="H,W|SIDE", help="The middle part to keep."),
    click.option("--interpolation", type=_choice(Interpolation), help="[default: bilinear]"),
    click.option("--channels", type=_choice(ChannelOrder), help="[default: RGB]"),
    click.option(
        "--scale", type=_number, metavar="1/255", help="To multiply its pixels, 0 to 255, by."
    ),
    click.option("--mean", type=_numbers, metavar="A,B,C", help="To subtract, after that."),
    click.option("--std", type=_numbers, metavar="A,B,C", help="To divide by, after that."),
    click.option(
        "--softmax/--no-softmax", default=None, help="Whether to make probabilities of the scores."
    ),
    click.option("--labels", type=PATH, help="A text file with a class name a line."),
)


def image_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options, and pass them on as `labels` and one `preprocessing` of those given."""

    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in Preprocessing.__struct_fields__}
        command(preprocessing={k: v for k, v in given.items() if v is not None}, **arguments)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), gathered)
