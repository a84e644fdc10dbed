"""Names and labels as people type them, and as messages show them."""

import unicodedata
from collections import Counter
from collections.abc import Sequence


def tidy(text: str) -> str:
    """Single spaces, and one spelling of each accent: macOS gives folder names the rarer one."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def name_key(name: str) -> str:
    """What names share if they differ only in letter case or spacing."""
    return tidy(unicodedata.normalize("NFKC", name)).casefold()


def loose_key(value: str) -> str:
    return name_key(value).replace(" ", "").removesuffix(".")


def usual_spellings(texts: Sequence[str], counts: Sequence[int], notes: list[str]) -> list[str]:
    """Each text as most rows spell it, whatever its letter case and spacing.

    Short codes such as AA, Aa and aa stay apart, unless a spelling is rare enough to be a slip.
    """
    rows = Counter[str]()
    for text, count in zip(texts, counts, strict=True):
        rows[tidy(text)] += count
    commonest, chosen = dict[str, str](), {}
    for text, count in rows.most_common():
        usual = commonest.setdefault(key := loose_key(text), text)
        chosen[text] = text if len(key) <= 2 and 10 * count > rows[usual] else usual
        if text != usual and len(notes) < 20:
            verb = "is read as" if chosen[text] == usual else "is kept apart from"
            notes.append(f"{text!r} {verb} {usual!r}, which differs only in case or spacing.")
    return [chosen[tidy(text)] for text in texts]


def listed(names: Sequence[str], most: int = 12) -> str:
    shown = names if len(names) <= most else [*names[: most - 3], "...", *names[-2:]]
    return printable(", ".join(name[:40] for name in shown))


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
