"""Add a command's trials to a run, unless they do not belong with the trials that it holds."""

import contextlib
import json
from collections.abc import Callable, Iterator

from sae_jax.buckets.copies import WriteConflict
from sae_jax.errors import UsageError, flag
from sae_jax.settings import show
from sae_jax.storage.records import RunConfig, TrialRecord, Values
from sae_jax.storage.runs import RunFolder


def register(
    folder: RunFolder,
    config: RunConfig,
    *,
    mix_code: bool,
    resolve: Callable[[Values], Values] = lambda _: {},
) -> list[int]:
    """Merge a command's `config` into the run's, and return the numbers of its trials there.

    `resolve` fills in `auto` as this machine would, to compare with what the run chose before.
    """
    while True:
        with contextlib.suppress(WriteConflict), folder.volume.exclusive():
            merged: RunConfig = {**config, "trials": []}
            if folder.started:
                merged = folder.config()
                merged["scanned"] = list(dict.fromkeys(merged["scanned"] + config["scanned"]))
                for found, remedy in _conflicts(merged, config, mix_code, resolve):
                    raise UsageError(
                        f"{folder.path} holds a run {found}. Give a new {flag('out')}{remedy}."
                    )
                merged["code"] |= config["code"]
            numbers = _add_trials(merged["trials"], config["trials"])
            folder.write_config(merged)
            return numbers
        folder.volume.refresh()


def _identity(trial: TrialRecord) -> str:
    return json.dumps([trial["name"], trial["resolved"]], sort_keys=True)


def _add_trials(known: list[TrialRecord], trials: list[TrialRecord]) -> list[int]:
    numbers = {_identity(trial): number for number, trial in enumerate(known)}
    for trial in trials:
        if (number := numbers.setdefault(_identity(trial), len(known))) == len(known):
            known.append(trial)
        known[number]["baselines"] = trial["baselines"] or known[number]["baselines"]
    return [numbers[_identity(trial)] for trial in trials]


def _conflicts(
    old: RunConfig, new: RunConfig, mix_code: bool, resolve: Callable[[Values], Values]
) -> Iterator[tuple[str, str]]:
    """Each reason that `new` cannot extend `old`, with any remedy other than a new folder."""
    edited = [name for name, code in new["code"].items() if old["code"].get(name, code) != code]
    if edited and "." in old["code"]["sae-jax"]:  # Format 1 has a version in place of a digest.
        yield f"of release {old['code']['sae-jax']}, which can be read but not extended", ""
    if changes := [*_changes_of_run(old, new)] or [*dict.fromkeys(_changes_of_settings(old, new))]:
        yield "with " + "; ".join(changes[:3]), ""
    if edited and not mix_code:
        remedy = f", or pass {flag('mix_code')} to keep its trials and add to them"
        yield f"made by other code: {' and '.join(edited)} changed since", remedy
    for before, now in _namesakes(old, new):
        here = resolve(before["settings"])
        for name, value in before["resolved"].items():
            chosen, choice = show(value), show(here.get(name, value))
            if now["settings"].get(name, 0) is None and chosen != choice:
                found = f"in which auto chose {flag(name)}={chosen}, but here it chooses {choice}"
                yield found, ", or give that value"


def _changes_of_run(old: RunConfig, new: RunConfig) -> Iterator[str]:
    for name in ("study", "preset", "x64", "test_folds"):
        if old.get(name) != new.get(name):
            yield f"{name} {old.get(name) or 'unset'}, not {new.get(name) or 'unset'}"
    if old["data"]["fingerprint"] != new["data"]["fingerprint"]:
        yield f"other data ({old['data']['source']})"


def _namesakes(old: RunConfig, new: RunConfig) -> list[tuple[TrialRecord, TrialRecord]]:
    """For each name that both have, the first trial of that name in each."""
    before, now = ({t["name"]: t for t in reversed(config["trials"])} for config in (old, new))
    return [(before[name], now[name]) for name in now if name in before]


def _changes_of_settings(old: RunConfig, new: RunConfig) -> Iterator[str]:
    def differs(name: str, a: Values, b: Values) -> bool:
        return name not in old["scanned"] and show(a.get(name)) != show(b.get(name))

    def describe(name: str, a: Values, b: Values) -> str:
        return f"{flag(name)}={show(a.get(name))}, not {show(b.get(name))}"

    for before, now in (pairs := _namesakes(old, new)):
        given = before["settings"], now["settings"]
        resolved = before["resolved"], now["resolved"]
        for name in before["settings"]:
            if name in now["settings"] and differs(name, *given) and differs(name, *resolved):
                yield describe(name, *given)
    # A trial that `only` adds has no namesake in the run, so the flags themselves must agree.
    for name in () if pairs else old["flags"] | new["flags"]:
        if differs(name, old["flags"], new["flags"]):
            yield describe(name, old["flags"], new["flags"])
