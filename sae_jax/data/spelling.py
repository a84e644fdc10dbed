"""Names and labels as people type them, and as messages show them."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from sae_jax.errors import printable

_FEW_SLIPS, _SLIP_SHARE = 5, 0.02


def tidy(text: str) -> str:
    """Single spaces, and one spelling of each accent: macOS gives folder names the rarer one."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def name_key(name: str) -> str:
    """What names share if they differ only in letter case or spacing."""
    return tidy(unicodedata.normalize("NFKC", name)).casefold()


def loose_key(value: str) -> str:
    return name_key(value).replace(" ", "").removesuffix(".")


def usual_spellings(texts: Sequence[str], counts: Sequence[int], notes: list[str]) -> list[str]:
    """Each text as most rows spell it, if it is a rare slip of letter case or spacing.

    Spellings that are both common, such as the chords CM7 and Cm7, stay apart.
    """
    rows = Counter[str]()
    for text, count in zip(texts, counts, strict=True):
        rows[tidy(text)] += count
    commonest, chosen = dict[str, str](), {}
    for text, count in rows.most_common():
        usual = commonest.setdefault(loose_key(text), text)
        is_slip = count <= min(rows[usual] / 4, max(_FEW_SLIPS, _SLIP_SHARE * rows[usual]))
        chosen[text] = usual if is_slip else text
        if text != usual and len(notes) < 20:
            verb = "is read as" if chosen[text] == usual else "is kept apart from"
            notes.append(f"{text!r} {verb} {usual!r}, which differs only in case or spacing.")
    return [chosen[tidy(text)] for text in texts]


def listed(names: Sequence[str], most: int = 12) -> str:
    shown = names if len(names) <= most else [*names[: most - 3], "...", *names[-2:]]
    return printable(", ".join(name[:40] for name in shown))
