"""Scans: from `--scan` text to the settings of each trial."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sae_jax.errors import UsageError, flag
from sae_jax.ops.random import host_generator
from sae_jax.settings import Settings, SettingSpec, Value

_MOST_TRIALS = 100_000
_RANGE = re.compile(r"(lin|log|range)\((.*)\)")


class ScanInterval(NamedTuple):
    """Numbers from `low` to `high`, evenly spread on a linear or a logarithmic scale."""

    spec: SettingSpec
    low: float
    high: float
    logarithmic: bool

    def at(self, fraction: float) -> Value:
        if self.logarithmic:
            value = self.low * (self.high / self.low) ** fraction
        else:
            value = self.low + (self.high - self.low) * fraction
        # Rounded to six digits, so that 0.01 from a range and 0.01 from a list are the same trial.
        return self.spec.check(round(value) if self.spec.kind is int else float(f"{value:.6g}"))


Axis = list[Value] | ScanInterval


def _check_size(trials: int) -> None:
    if trials > _MOST_TRIALS:
        raise UsageError(
            f"This scan has {trials:,} trials, and the limit is {_MOST_TRIALS:,}. Scan fewer "
            f"values, or draw a sample of them with {flag('random')}=N."
        )


def _parse_range(spec: SettingSpec, kind: str, arguments: str) -> Axis:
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
        _check_size(stop - start)
        return [spec.check(value) for value in range(start, stop)]
    if len(numbers) not in (2, 3) or (kind == "log" and min(numbers) <= 0):
        raise usage
    interval = ScanInterval(spec, numbers[0], numbers[1], kind == "log")
    if len(numbers) == 2:
        return interval
    count = int(numbers[2])
    _check_size(count)
    return [interval.at(index / max(count - 1, 1)) for index in range(count)]


def _axis(spec: SettingSpec, values: str | Iterable[object]) -> Axis:
    axis: Axis
    if not isinstance(values, str):
        axis = [spec.check(v) for v in (values if isinstance(values, Iterable) else [values])]
    elif match := _RANGE.fullmatch(values):
        axis = _parse_range(spec, *match.groups())
    else:
        axis = [spec.parse(value) for value in values.split(",") if value.strip()]
    if not axis:
        raise UsageError(f"The scan of {spec.name} has no values. Write {spec.name}=V1,V2.")
    return list(dict.fromkeys(axis)) if isinstance(axis, list) else axis


def axes_of(
    settings: type[Settings], scan: Mapping[str, str | Iterable[object]]
) -> dict[str, Axis]:
    """Each scanned setting's values, from a list or from text such as `0.01,0.05` or `range(3)`."""
    return {name: _axis(settings.spec(name), values) for name, values in scan.items()}


def split_scans(scans: Sequence[str]) -> dict[str, str]:
    """Split each text such as `rho=0.01,0.05` into the name and the text of its values."""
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
    """The full grid, or `draws` random points of it. Each point will be run `times` times.

    Seeds are never drawn: each point runs with all of them. A larger number of draws begins with
    the points of a smaller one, so a search can be extended.
    """
    drawn = {name: axis for name, axis in axes.items() if draws and name != "seed"}
    if draws and not drawn:
        raise UsageError(
            f"{flag('random')} needs a scan of something other than seed to draw from."
        )
    crossed = {n: axis for n, axis in axes.items() if n not in drawn and isinstance(axis, list)}
    if endless := [name for name in axes if name not in drawn | crossed]:
        raise UsageError(
            f"The range for {endless[0]} needs a count, as in log(1,100,5), or {flag('random')}."
        )
    _check_size(times * (draws or 1) * math.prod(map(len, crossed.values())))
    generators = {name: host_generator(seed, name) for name in drawn}

    def draw(name: str, axis: Axis) -> Value:
        fraction = generators[name].random()
        return axis[int(fraction * len(axis))] if isinstance(axis, list) else axis.at(fraction)

    samples = dict.fromkeys(tuple(draw(*item) for item in drawn.items()) for _ in range(draws or 1))
    return [
        dict(zip([*drawn, *crossed], sample + values, strict=True))
        for sample in samples
        for values in itertools.product(*crossed.values())
    ]
