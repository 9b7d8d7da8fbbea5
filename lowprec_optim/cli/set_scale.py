"""`lowprec-optim set-scale`."""

import argparse
from typing import Any

from ..checkpoint import convert, sources
from ..checkpoint.contents import Checkpoint
from ..report import words
from ..state import checks
from ..state.keys import SCALE_SUFFIX, flat_scale_key
from ..terminal import printable
from .common import add_source, source_of, with_plain_errors

# The power of a moment that the update is proportional to, where it has one.
_POWERS = {"moment1": 1.0, "moment2": -0.5, "moment2_max": -0.5, "moment2_col": -0.5}


def add_to(subparsers: Any) -> None:
    about = "Change one moment's scale, and say what that does to the next update."
    parser = subparsers.add_parser("set-scale", help=about, description=about)
    add_source(parser, "SRC")
    parser.add_argument("destination", metavar="DST", help="the file to write")
    parser.add_argument("key", metavar="KEY", help="such as fc.weight_moment1_0.SCALE_VALUE")
    parser.add_argument("value", metavar="VALUE", type=float, help="moment = stored / VALUE")
    parser.add_argument(
        "--force", action="store_true", help="replace DST if it exists; allow a VALUE <= 0"
    )
    parser.set_defaults(handler=run)


def _effect(checkpoint: Checkpoint, key: str, factor: float) -> str:
    """What multiplying a moment by a factor does to the next update."""
    moment, others, algorithm = next(
        (moment, entry.moments, algorithm)
        for algorithm, _, name, entry in checkpoint.walk()
        for moment in entry.moments
        if flat_scale_key(name, moment) == key
    )
    if algorithm.name in ("Lion", "Muon"):
        return "The next update keeps its size (a factor of 1), but its direction can change."
    if moment == "moment2_row":
        return "The next update changes by a factor of about 1: the rows count only as ratios."
    if moment == "grad_mean":
        return "The next update changes by no fixed factor: it divides by sqrt(moment2 - mean^2)."
    mixed = moment == "moment1" and "slow_mean" in others
    if moment not in _POWERS or mixed or algorithm.declaration:
        return f"The next update of {algorithm.name} changes by no fixed factor."
    change = (
        f"The next update changes by a factor of about {words.factor(factor ** _POWERS[moment])}"
    )
    if "moment2_max" in others and moment != "moment1":
        return f"{change} at most: amsgrad divides by the larger of moment2 and moment2_max."
    return f"{change}, as far as the moment outweighs the new gradient and eps."


@with_plain_errors
def run(args: argparse.Namespace) -> int:
    opened = sources.open_source(source_of(args))
    checkpoint, key = opened.checkpoint, args.key
    if not any("moment_dtype" in group for group in checkpoint.groups):
        raise ValueError(
            f"{args.source!r} is torch's own checkpoint, which has no scales. Convert it first."
        )
    moments = checkpoint.moments_by_scale_key()
    if key not in moments and (key := key + SCALE_SUFFIX) not in moments:
        raise checks.unknown_scale(args.key, list(moments))
    moment = moments[key]
    old, moment.scale = moment.scale, checks.scale(key, args.value)
    checks.stays_finite(key, moment)
    factor = (old if old > 0 else 1.0) / (moment.scale if moment.scale > 0 else 1.0)
    effect = f"The moment changes by a factor of {words.factor(factor)}."
    if moment.scale <= 0 and not args.force:
        raise ValueError(f"A scale <= 0 means unscaled. {effect} If you mean it, use --force.")
    convert.check_destination(args.destination, opened, args.force)
    convert.write(checkpoint, args.destination)
    print(f"{printable(key)}: {old:.9g} -> {moment.scale:.9g}")
    print(effect)
    print(_effect(checkpoint, key, factor))
    print(f"Wrote {printable(args.destination)}.")
    return 0
