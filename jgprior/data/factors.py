"""The factors that `by` names, and each row's group in them."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jgprior.data.cells import match_names, tidy
from jgprior.data.labels import identity
from jgprior.errors import InputError, suggest

_JOINT = "\x1f"
"""Between the parts of a nested label. No label has it, for it counts as a space."""


def named_factors(by: Sequence[str], available: Collection[str]) -> dict[str, tuple[str, ...]]:
    """The columns of each factor. "batch/cask" is two: batch, and cask within batch."""
    factors: dict[str, tuple[str, ...]] = {}
    for entry in map(tidy, by):
        parts = [entry] if entry in available else [tidy(part) for part in entry.split("/")]
        matches = match_names(parts, list(available))
        unknown = [part for part in parts if matches[part] is None]
        if unknown:
            raise InputError(f"`by` names {unknown[0]!r}, which is not a column. {suggest(unknown[0], available)}")
        path = tuple(matches[part] or "" for part in parts)
        for depth in range(1, len(path) + 1):
            if path[:depth] not in factors.values():
                factors["/".join(path[:depth]) if path[depth - 1] in factors else path[depth - 1]] = path[:depth]
            elif depth == len(path) and list(map(tidy, by)).count(entry) > 1:
                raise InputError(f"`by` names {entry!r} twice. Keep one.")
    if not factors:
        raise InputError("`by` must name at least one column, whose values say which group a row is in.")
    return factors


def columns_in(factors: Collection[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(name for columns in factors for name in columns))


def _keys(labels: pd.DataFrame, columns: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each row's index among the distinct labels, or −1 if any part of its own is missing; and those labels."""
    parts = [labels[name].array for name in columns]
    indices = np.zeros(len(labels), int)
    is_missing = np.zeros(len(labels), bool)
    for part in parts:
        is_missing |= np.append(part.categories == "", True)[part.codes]
        indices = pd.factorize(indices * (len(part.categories) + 1) + part.codes)[0]
    indices[~is_missing], distinct = pd.factorize(indices[~is_missing])
    indices[is_missing] = -1
    examples = np.zeros(len(distinct) + 1, int)
    examples[indices] = np.arange(len(indices))
    texts = (np.asarray(part.categories[part.codes[examples[:-1]]], object) for part in parts)
    return indices, list(map(_JOINT.join, zip(*texts, strict=True)))


def _identity(label: str) -> str:
    return _JOINT.join(map(identity, label.split(_JOINT)))


def _respelled(labels: Sequence[str], first_code: int) -> dict[str, int]:
    """The codes of the labels that are not their own identity, by that."""
    identities = enumerate(map(_identity, labels))
    return {same: first_code + index for index, same in identities if same != labels[index]}


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    name: str
    columns: tuple[str, ...]
    """Its own, after those of any factors that it is nested in."""
    labels: pd.Index
    """A group's code is its index here."""
    is_text: bool = False
    """Labels such as "7" came as text, and so are given back as text."""

    @classmethod
    def empty(cls, name: str, columns: Sequence[str], is_text: bool) -> "Factor":
        return cls(name, tuple(columns), pd.Index([], dtype=object), is_text)

    @functools.cached_property
    def _by_identity(self) -> dict[str, int]:
        return _respelled(self.labels.tolist(), 0)

    def _codes_of(self, keys: Sequence[str]) -> np.ndarray:
        codes = self.labels.get_indexer(pd.Index(keys, dtype=object))
        if len(self.labels) and len(unknown := np.flatnonzero(codes < 0)):
            identities = [_identity(keys[index]) for index in unknown.tolist()]
            near = self.labels.get_indexer(pd.Index(identities, dtype=object))
            codes[unknown] = np.where(near < 0, [self._by_identity.get(each, -1) for each in identities], near)
        return codes

    def _located(self, labels: pd.DataFrame) -> tuple[np.ndarray, list[str], np.ndarray]:
        """As `_keys`, with one key for the spellings of an unseen group; and each key's code, or −1."""
        indices, keys = _keys(labels, self.columns)
        codes, same, first = self._codes_of(keys), np.arange(len(keys)), dict[str, int]()
        for index in sorted(np.flatnonzero(codes < 0).tolist(), key=keys.__getitem__):
            same[index] = first.setdefault(_identity(keys[index]), index)
        kept, renumbered = np.unique(same, return_inverse=True)
        return np.append(renumbered, -1)[indices], [keys[index] for index in kept.tolist()], codes[kept]

    def codes(self, labels: pd.DataFrame, *, apart: bool = False) -> np.ndarray:
        """−1 where the group is unseen, or its label is missing. With `apart`, each such has its own negative code."""
        indices, keys, by_key = self._located(labels)
        codes = np.append(by_key, -1)[indices]
        return (
            np.where(codes < 0, -1 - np.where(indices < 0, len(keys) + np.arange(len(indices)), indices), codes)
            if apart
            else codes
        )

    def with_groups_of(self, labels: pd.DataFrame, locate: Any) -> tuple["Factor", np.ndarray]:
        """This factor with any new groups, in the order of their labels; and each row's code. `locate` names a row."""
        indices, keys, codes = self._located(labels)
        is_missing = indices < 0
        if is_missing.any():
            raise InputError(
                f"The group {self.name!r} is missing in {locate(is_missing.argmax())}, and in {is_missing.sum():,} "
                "row(s) in all. Give each row its group, or drop those rows."
            )
        unknown = sorted(np.flatnonzero(codes < 0), key=keys.__getitem__)
        if not len(unknown):
            return self, codes[indices]
        codes[unknown], added = len(self.labels) + np.arange(len(unknown)), [keys[index] for index in unknown]
        larger = dataclasses.replace(
            self, labels=pd.Index(np.append(self.labels, np.array(added, object)), dtype=object)
        )
        vars(larger)["_by_identity"] = _respelled(added, len(self.labels)) | self._by_identity
        return larger, codes[indices]

    @property
    def shown(self) -> list[str]:
        return [label.replace(_JOINT, "/") for label in self.labels]

    def on_unseen(self, labels: pd.DataFrame) -> list[str]:
        """How many of these rows' groups are."""
        indices, keys, codes = self._located(labels)
        unseen, notes = np.flatnonzero(codes < 0), []
        if len(unseen):
            examples = ", ".join(repr(keys[index].replace(_JOINT, "/")) for index in unseen[:3])
            notes.append(
                f"{len(unseen):,} unseen group(s) of {self.name!r} ({examples}{', …' * (len(unseen) > 3)}), with "
                f"{np.isin(indices, unseen).sum():,} row(s), are predicted by the prior for a new group."
            )
        count = np.sum(indices < 0)
        if count:
            notes.append(
                f"The group {self.name!r} is missing in {count:,} row(s), which are predicted as a new group's."
            )
        return notes

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "columns": self.columns, "labels": self.labels.tolist(), "is_text": self.is_text}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Factor":
        labels = pd.Index(stored["labels"], dtype=object)
        if not labels.is_unique:
            raise ValueError("two groups have one label")
        return cls(stored["name"], tuple(stored["columns"]), labels, stored["is_text"])
