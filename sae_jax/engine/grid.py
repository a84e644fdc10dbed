"""Scans: from `--scan` text to the settings of each trial."""

import itertools
import math
import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sae_jax.errors import UsageError
from sae_jax.settings import Settings, Spec

MOST_TRIALS = 100_000
_RANGE = re.compile(r"(lin|log|range)\((.*)\)")


class Interval(NamedTuple):
    """Numbers from `low` to `high`, evenly spread on a linear or a logarithmic scale."""

    spec: Spec
    low: float
    high: float
    logarithmic: bool

    def at(self, fraction: float) -> Any:
        if self.logarithmic:
            value = self.low * (self.high / self.low) ** fraction
        else:
            value = self.low + (self.high - self.low) * fraction
        # Six digits, so that 0.01 from a range and 0.01 from a list are the same trial.
        return self.spec.check(round(value) if self.spec.kind is int else float(f"{value:.6g}"))


Axis = list[Any] | Interval


def _refuse_size(trials: int) -> None:
    if trials > MOST_TRIALS:
        raise UsageError(
            f"This scan has {trials:,} trials, and the limit is {MOST_TRIALS:,}. Scan fewer "
            "values, or draw a sample of them with --random=N."
        )


def _parse_range(spec: Spec, kind: str, arguments: str) -> Axis:
    usage = UsageError(
        f"--scan={spec.name}={kind}({arguments}) is not possible. For a numeric setting, write "
        "range(STOP), range(START,STOP), lin(LOW,HIGH,COUNT) or log(LOW,HIGH,COUNT) above 0."
    )
    try:
        numbers = [float(argument) for argument in arguments.split(",")]
    except ValueError:
        raise usage from None
    if spec.kind not in (int, float) or not all(map(math.isfinite, numbers)):
        raise usage
    if kind == "range":
        if len(numbers) > 2 or not all(number.is_integer() for number in numbers):
            raise usage
        start, stop = map(int, [0, *numbers][-2:])
        _refuse_size(stop - start)
        return [spec.check(value) for value in range(start, stop)]
    if len(numbers) not in (2, 3) or (kind == "log" and min(numbers) <= 0):
        raise usage
    interval = Interval(spec, numbers[0], numbers[1], kind == "log")
    if len(numbers) == 2:
        return interval
    count = int(numbers[2])
    _refuse_size(count)
    return [interval.at(index / max(count - 1, 1)) for index in range(count)]


def parse_scans(settings: type[Settings], scans: Sequence[str]) -> dict[str, Axis]:
    """The values of each scanned setting, from texts such as `rho=0.01,0.05` or `seed=range(3)`."""
    axes: dict[str, Axis] = {}
    for scan in scans:
        name, _, text = (part.strip() for part in scan.partition("="))
        spec = settings.spec(name)
        if name in axes:
            raise UsageError(f"{name} is scanned twice. Put all its values in one --scan.")
        if match := _RANGE.fullmatch(text):
            axis = _parse_range(spec, *match.groups())
        else:
            axis = [spec.parse(value) for value in text.split(",") if value.strip()]
        if not axis:
            raise UsageError(f"--scan={scan} has no values. Write --scan={name}=V1,V2.")
        axes[name] = axis if isinstance(axis, Interval) else list(dict.fromkeys(axis))
    return axes


def points(axes: dict[str, Axis], draws: int | None = None, times: int = 1) -> list[dict[str, Any]]:
    """The full grid, or `draws` random points of it, to be run `times` over.

    Seeds are never drawn: each point runs with all of them. More draws extend fewer.
    """
    drawn = {name: axis for name, axis in axes.items() if draws and name != "seed"}
    crossed = {name: axis for name, axis in axes.items() if name not in drawn}
    if draws and not drawn:
        raise UsageError("--random needs a --scan of something other than seed to draw from.")
    for name, axis in crossed.items():
        if isinstance(axis, Interval):
            raise UsageError(
                f"The range for {name} needs a count, as in log(1,100,5), or --random."
            )
    _refuse_size(times * (draws or 1) * math.prod(map(len, crossed.values())))
    sources = {name: random.Random(name) for name in drawn}

    def draw(name: str, axis: Axis) -> Any:
        fraction = sources[name].random()
        return axis.at(fraction) if isinstance(axis, Interval) else axis[int(fraction * len(axis))]

    samples = dict.fromkeys(tuple(draw(*item) for item in drawn.items()) for _ in range(draws or 1))
    return [
        dict(zip([*drawn, *crossed], sample + values, strict=True))
        for sample in samples
        for values in itertools.product(*crossed.values())
    ]
