"""Scans: from `--scan` text to the settings of each trial."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sae_jax.errors import UsageError, flag
from sae_jax.ops.random import host_generator
from sae_jax.settings import Settings, Spec, Value

MOST_TRIALS = 100_000
_RANGE = re.compile(r"(lin|log|range)\((.*)\)")


class Interval(NamedTuple):
    """Numbers from `low` to `high`, evenly spread on a linear or a logarithmic scale."""

    spec: Spec
    low: float
    high: float
    logarithmic: bool

    def at(self, fraction: float) -> Value:
        if self.logarithmic:
            value = self.low * (self.high / self.low) ** fraction
        else:
            value = self.low + (self.high - self.low) * fraction
        # Six digits, so that 0.01 from a range and 0.01 from a list are the same trial.
        return self.spec.check(round(value) if self.spec.kind is int else float(f"{value:.6g}"))


Axis = list[Value] | Interval


def _refuse_size(trials: int) -> None:
    if trials > MOST_TRIALS:
        raise UsageError(
            f"This scan has {trials:,} trials, and the limit is {MOST_TRIALS:,}. Scan fewer "
            f"values, or draw a sample of them with {flag('random')}=N."
        )


def _parse_range(spec: Spec, kind: str, arguments: str) -> Axis:
    usage = UsageError(
        f"{flag('scan')}={spec.name}={kind}({arguments}) is not possible. For a numeric "
        "setting, write range(STOP), range(START,STOP), lin(LOW,HIGH,COUNT) or "
        "log(LOW,HIGH,COUNT) above 0."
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


def _axis(spec: Spec, values: str | Iterable[object]) -> Axis:
    axis: Axis
    if not isinstance(values, str):
        axis = [spec.check(v) for v in (values if isinstance(values, Iterable) else [values])]
    elif match := _RANGE.fullmatch(values):
        axis = _parse_range(spec, *match.groups())
    else:
        axis = [spec.parse(value) for value in values.split(",") if value.strip()]
    if not axis:
        raise UsageError(f"The scan of {spec.name} has no values. Write {spec.name}=V1,V2.")
    return axis if isinstance(axis, Interval) else list(dict.fromkeys(axis))


def axes_of(
    settings: type[Settings], scan: Mapping[str, str | Iterable[object]]
) -> dict[str, Axis]:
    """Each scanned setting's values, from a list or from text such as `0.01,0.05` or `range(3)`."""
    return {name: _axis(settings.spec(name), values) for name, values in scan.items()}


def split_scans(scans: Sequence[str]) -> dict[str, str]:
    """Flags such as `rho=0.01,0.05` by name."""
    found: dict[str, str] = {}
    for scan in scans:
        name, _, text = (part.strip() for part in scan.partition("="))
        if name in found:
            raise UsageError(f"{name} is scanned twice. Put all its values in one --scan.")
        found[name] = text
    return found


def points(
    axes: dict[str, Axis], draws: int | None = None, times: int = 1, seed: int = 0
) -> list[dict[str, Value]]:
    """The full grid, or `draws` random points of it, to be run `times` over.

    Seeds are never drawn: each point runs with all of them. More draws extend fewer.
    """
    drawn = {name: axis for name, axis in axes.items() if draws and name != "seed"}
    crossed = {name: axis for name, axis in axes.items() if name not in drawn}
    if draws and not drawn:
        raise UsageError(
            f"{flag('random')} needs a scan of something other than seed to draw from."
        )
    for name, axis in crossed.items():
        if isinstance(axis, Interval):
            raise UsageError(
                f"The range for {name} needs a count, as in log(1,100,5), or {flag('random')}."
            )
    _refuse_size(times * (draws or 1) * math.prod(map(len, crossed.values())))
    sources = {name: host_generator(seed, name) for name in drawn}

    def draw(name: str, axis: Axis) -> Value:
        fraction = sources[name].random()
        return axis.at(fraction) if isinstance(axis, Interval) else axis[int(fraction * len(axis))]

    samples = dict.fromkeys(tuple(draw(*item) for item in drawn.items()) for _ in range(draws or 1))
    return [
        dict(zip([*drawn, *crossed], sample + values, strict=True))
        for sample in samples
        for values in itertools.product(
            *(axis for axis in crossed.values() if isinstance(axis, list))
        )
    ]
