"""Add a command's trials to a run, unless they do not belong with those that it holds."""

import contextlib
import json
from collections.abc import Callable, Iterator

from sae_jax.buckets.copies import Conflict
from sae_jax.errors import UsageError, flag
from sae_jax.settings import show
from sae_jax.storage.records import RunConfig, TrialRecord, Values
from sae_jax.storage.runs import RunFolder

Resolve = Callable[[Values], Values]


def register(
    folder: RunFolder, config: RunConfig, *, mix_code: bool, resolve: Resolve | None = None
) -> list[int]:
    """Record the command, and give each of its trials its number in the run."""
    while True:
        with contextlib.suppress(Conflict), folder.volume.exclusive():
            return _merge(folder, config, mix_code, resolve)
        folder.volume.refresh()


def _merge(
    folder: RunFolder, config: RunConfig, mix_code: bool, resolve: Resolve | None
) -> list[int]:
    merged = config.copy()
    merged["trials"] = []
    if folder.started:
        merged = folder.config()
        merged["scanned"] = list(dict.fromkeys(merged["scanned"] + config["scanned"]))
        _refuse_changes(folder, merged, config, mix_code, resolve)
        merged["code"] |= config["code"]
    known = merged["trials"]
    numbers = {_identity(trial): number for number, trial in enumerate(known)}
    for trial in config["trials"]:
        if (number := numbers.setdefault(_identity(trial), len(known))) == len(known):
            known.append(trial)
        known[number]["baselines"] = trial["baselines"] or known[number]["baselines"]
    folder.write_config(merged)
    return [numbers[_identity(trial)] for trial in config["trials"]]


def _identity(trial: TrialRecord) -> str:
    return json.dumps([trial["name"], trial["resolved"]], sort_keys=True)


def _refuse_changes(
    folder: RunFolder, old: RunConfig, new: RunConfig, mix_code: bool, resolve: Resolve | None
) -> None:
    def refusal(found: str, other_way: str = "") -> UsageError:
        return UsageError(
            f"{folder.path} holds a run {found}. Give a new {flag('out')}{other_way}."
        )

    edited = [name for name, code in new["code"].items() if old["code"].get(name, code) != code]
    if edited and "." in old["code"]["sae-jax"]:
        raise refusal(f"of release {old['code']['sae-jax']}, which can be read but not extended")
    if changes := list(_other_run(old, new)) or list(dict.fromkeys(_other_settings(old, new))):
        raise refusal("with " + "; ".join(changes[:3]))
    if edited and not mix_code:
        raise refusal(
            f"made by other code: {' and '.join(edited)} changed since",
            f", or pass {flag('mix_code')} to keep its trials and add to them",
        )
    for before, now in _pairs(old, new) if resolve else ():
        here = resolve(before["settings"]) if resolve else {}
        for name, chosen in before["resolved"].items():
            is_auto = now["settings"].get(name, 0) is None
            if is_auto and show(here.get(name, chosen)) != show(chosen):
                raise refusal(
                    f"in which auto chose {flag(name)}={show(chosen)}, but here it chooses "
                    f"{show(here[name])}",
                    ", or give that value",
                )


def _other_run(old: RunConfig, new: RunConfig) -> Iterator[str]:
    for name in ("study", "preset", "x64", "test_folds"):
        if old.get(name) != new.get(name):
            yield f"{name} {old.get(name) or 'unset'}, not {new.get(name) or 'unset'}"
    if old["data"]["fingerprint"] != new["data"]["fingerprint"]:
        yield f"other data ({old['data']['source']})"


def _pairs(old: RunConfig, new: RunConfig) -> list[tuple[TrialRecord, TrialRecord]]:
    before, now = ({t["name"]: t for t in reversed(config["trials"])} for config in (old, new))
    return [(before[name], now[name]) for name in now if name in before]


def _other_settings(old: RunConfig, new: RunConfig) -> Iterator[str]:
    def differ(name: str, a: Values, b: Values) -> bool:
        return name not in old["scanned"] and show(a.get(name)) != show(b.get(name))

    def change(name: str, a: Values, b: Values) -> str:
        return f"{flag(name)}={show(a.get(name))}, not {show(b.get(name))}"

    pairs = _pairs(old, new)
    for a, b in pairs:
        for name in (name for name in a["settings"] if name in b["settings"]):
            if differ(name, a["settings"], b["settings"]) and differ(
                name, a["resolved"], b["resolved"]
            ):
                yield change(name, a["settings"], b["settings"])
    # A trial that `only` adds has no earlier self, so the flags themselves must agree.
    for name in () if pairs else old["flags"] | new["flags"]:
        if differ(name, old["flags"], new["flags"]):
            yield change(name, old["flags"], new["flags"])
