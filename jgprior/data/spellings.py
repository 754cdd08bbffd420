"""When two spellings are one category."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

_TRUTH = {"true": 1, "yes": 1, "1": 1, "false": 0, "no": 0, "0": 0}
_LARGE = 5
"""Rows."""


def as_text(value: object) -> str:
    """A category's name. 3 and 3.0 are one, because a missing value makes floats of a column of integers."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def whole(text: str) -> str:
    return re.sub(r"^([+-]?\d+)[.,]0{1,2}$", r"\1", text)


def _is_word(text: str) -> bool:
    """As against a code such as Aa, mW or AABB, whose case may be all that tells it from another."""
    return text.casefold() in _TRUTH or len({letter for letter in text.casefold() if letter.isalpha()}) > 2


def _is_plain_case(text: str) -> bool:
    return text in (text.lower(), text.upper(), text.title(), text.capitalize())


def merged(counts: Mapping[str, int]) -> dict[str, str]:
    """Each spelling's category: the commonest among the words that differ from it only in case."""
    families = defaultdict(list)
    for text in counts:
        families[text.casefold()].append(text)
    clashes = [family for family in families.values() if len(family) > 1]
    chosen = {text: text for text in counts}
    if all(sum(not _is_plain_case(text) for text in family) < 2 for family in clashes):
        for family in filter(lambda family: _is_word(family[0]), clashes):
            chosen |= dict.fromkeys(family, max(family, key=lambda text: (counts[text], text)))
    return chosen


def look_alikes(counts: Mapping[str, int]) -> list[tuple[str, str]]:
    """Labels that differ from a large one only by case, spaces or full stops, each with that one."""
    families = defaultdict(list)
    for text in counts:
        families[re.sub(r"(?<!\d)[\s.]+|[\s.]+(?![\s.]*\d)", "", text).casefold()].append(text)
    pairs = []
    for family in families.values():
        largest, *others = sorted(family, key=lambda text: (-counts[text], text))
        if counts[largest] >= _LARGE:
            pairs += [(text, largest) for text in others if _is_word(text) or 2 * counts[text] <= counts[largest]]
    return pairs


def recognised(texts: Sequence[str], levels: Sequence[str], *, exact: bool = False) -> list[int]:
    """The index of each text among the levels, or −1. Another spelling counts if only one level could be meant."""
    is_truth = len(levels) <= 2 and all(level.casefold() in _TRUTH for level in levels)
    case_matters = len({level.casefold() for level in levels}) < len(levels)

    def identity(text: str) -> object:
        if is_truth and whole(text).casefold() in _TRUTH:
            return _TRUTH[whole(text).casefold()]
        if re.fullmatch(r"[+-]?\d{1,30}", whole(text)):
            return int(whole(text))
        return text if exact or case_matters or len(text) < 2 else text.casefold()

    indices, near = {level: index for index, level in enumerate(levels)}, defaultdict(list)
    if all(text in indices for text in texts):
        return [indices[text] for text in texts]
    for index, level in enumerate(levels):
        near[identity(level)].append(index)
    only = lambda candidates: candidates[0] if len(candidates) == 1 else -1
    return [indices[text] if text in indices else only(near[identity(text)]) for text in texts]
