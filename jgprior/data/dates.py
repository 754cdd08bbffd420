"""Dates and durations as numbers of days; a date counts from 1970, in UTC. A spelling with two readings is refused."""

import datetime
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jgprior.data.cells import matches
from jgprior.data.dataset import Format
from jgprior.errors import InputError

ORDERS = "ymd", "dmy", "mdy"
LOCAL, _OFFSETS = "local", "offsets"
_CLASSES = {"date": (datetime.date, np.datetime64, pd.Period), "duration": (datetime.timedelta, np.timedelta64)}
_SECONDS_A_DAY = 86_400
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_CODES = {name[:length]: f"m{number}" for number, name in enumerate(_MONTHS, start=1) for length in (3, 4, None)}
_MONTH_FORMATS = "%Y-%m", "%Y-m%m", "%m-%Y", "m%m-%Y"
_FORMATS = {
    "ymd": ("%Y-%m-%d", "%y-%m-%d", "%Y-m%m-%d"),  # nobody writes 23-Jan-06 for a day in 2023
    "dmy": ("%d-%m-%Y", "%d-%m-%y", "%d-m%m-%Y", "%d-m%m-%y"),
    "mdy": ("%m-%d-%Y", "%m-%d-%y", "m%m-%d-%Y", "m%m-%d-%y"),
}
"""A month's name is first written as m1 to m12, so that no locale matters."""

_NAME = "|".join(_MONTH_CODES)
_FIELD = rf"\d{{1,4}}|{_NAME}"
_CLOCK = r"(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
_ZONE = r"(?P<zone>z|utc|gmt|(?P<zone_hours>[+-]\d\d):?(?P<zone_minutes>\d\d)?)"
_DATE = (
    rf"^(?P<date>(?:{_FIELD})(?:st|nd|rd|th)?\.?[-/. ](?:(?:{_FIELD})(?:st|nd|rd|th)?[.,]?[-/. ])?\d{{1,4}})"
    rf"(?:(?:t|,? ){_CLOCK} ?{_ZONE}?)?$"
)
# Codes such as 12-3-4, versions such as 1.2.10, and ranges such as 2010-15 have the same fields.
_LIKE_A_DATE = (
    r"^((1[6-9]|2[01])\d\d[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](1[6-9]|2[01])\d\d|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
    rf"|(1[6-9]|2[01])\d\d-(0[1-9]|1[0-2])|(\d{{1,4}}(st|nd|rd|th)?\.?[-/ ])({_NAME})\.?,?[-/ ]\d{{1,4}}"
    rf"|({_NAME})\.?[-/ ](\d\d?(st|nd|rd|th)?,?[-/ ]\d\d(\d\d)?|\d{{4}}))($|[t, ])"
)
_UNITS = {"week": 7 * _SECONDS_A_DAY, "day": _SECONDS_A_DAY, "hour": 3600, "min": 60, "minute": 60, "second": 1}
_DURATION = (
    rf"^(?:(?P<count>[+-]?\d+(?:\.\d+)?) ?(?P<unit>{'|'.join(_UNITS)})s?,? ?)?"
    r"(?:(?P<sign>[+-]?)(?P<hour>\d+):(?P<minute>[0-5]\d):(?P<second>[0-5]\d(?:\.\d+)?))?$"
)


class Days(NamedTuple):
    values: np.ndarray
    format: Format


def as_text(days: float) -> str:
    if not abs(days) < 700_000:
        return f"day {days:g} from 1970"
    return str(np.datetime64(round(days * _SECONDS_A_DAY), "s")).replace("T", " ").removesuffix(" 00:00:00")


def _is_period(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "pandas.period"


def is_temporal(column: Any) -> bool:
    return pa.types.is_temporal(column.type) or _is_period(column.type)


def of_arrow(column: Any) -> Days | None:
    """None unless its type is a date's, a period's or a duration's."""
    kind = column.type
    if _is_period(kind):
        return of_series(column.to_pandas())
    if pa.types.is_date(kind):
        kind = pa.timestamp("ms")
        column = column.cast(kind)
    if not (pa.types.is_timestamp(kind) or pa.types.is_duration(kind)):
        return None
    return _of_times(column)


def _of_times(column: Any) -> Days:
    kind = column.type
    ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    days = ticks / (np.timedelta64(1, "D") / np.timedelta64(1, kind.unit))
    if pa.types.is_duration(kind):
        return Days(days, Format(days="duration"))
    zone = kind.tz or LOCAL
    # An offset does not say when its clocks change.
    return Days(days, Format(days="date", zone={"+00:00": "UTC"}.get(zone, _OFFSETS if zone[0] in "+-" else zone)))


def _of_objects(values: pd.Series) -> pd.Series:
    """With the type of dates or durations if any cell is one, in which case all must be."""
    types = set(map(type, values.dropna()))
    for kind, classes in _CLASSES.items():
        if not any(issubclass(each, classes) for each in types):
            continue
        is_other = values.notna() & ~values.map(lambda cell, classes=classes: isinstance(cell, classes))
        if is_other.any():
            raise InputError(
                f"In column {values.name!r}, row {is_other.argmax()} (from 0), {values[is_other].iloc[0]!r:.60} is not "
                f"a {kind} like the column's others. Convert it, make it missing, or make the column categorical."
            )
        if kind == "duration":
            return pd.to_timedelta(values)
        values = values.map(lambda cell: cell.start_time if isinstance(cell, pd.Period) else cell).astype(object)
        zones = {str(getattr(cell, "tzinfo", None) or "") for cell in values.dropna()}
        if len(zones) > 1 and "" in zones:
            raise InputError(f"In column {values.name!r}, only some dates have a time zone. Give them all one.")
        if len(zones) > 1:  # any offset but zero marks the zone as unknown
            return pd.to_datetime(values, utc=True).dt.tz_convert(datetime.timezone(datetime.timedelta(hours=1)))
        return pd.to_datetime(values)
    return values


def in_known_zone(days: Days, known: Format, column: str) -> Days:
    """Times with no zone are on the clock that the model's own rows had. Where that is not known, they are refused."""
    if known.zone is None or (known.zone == LOCAL) == (days.format.zone == LOCAL) or np.isnan(days.values).all():
        return days
    if known.zone == LOCAL:
        raise InputError(
            f"{column} has a time zone, but the model's own rows had none. Give the times on their clock with no zone, "
            "as .dt.tz_convert(ZONE).dt.tz_localize(None) does."
        )
    way = "Write the offset, as in 2024-03-09 12:00-05:00, or use .dt.tz_localize(ZONE)."
    if known.zone == _OFFSETS:
        raise InputError(f"{column} has no time zone, but the model's own rows had one. {way}")
    clock = pd.DatetimeIndex(np.round(days.values * _SECONDS_A_DAY * 1e6).astype("datetime64[us]"))
    moments = clock.tz_localize(known.zone, ambiguous="NaT", nonexistent="NaT")
    is_unclear = moments.isna() & clock.notna()
    if is_unclear.any():
        raise InputError(
            f"{column} has {clock[is_unclear][0]}, which the clocks of {known.zone} skip or show twice. {way}"
        )
    return _of_times(pa.array(moments))


def of_series(values: pd.Series) -> Days | None:
    """None unless it holds dates, periods or durations as such. A period counts as its start."""
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.start_time
    if values.dtype == object:
        values = _of_objects(values)
    return of_arrow(pa.array(values)) if values.dtype.kind in "mM" else None


def _fields(text: Any, pattern: str) -> dict[str, Any]:
    """A field that is absent is empty, and all those of a cell that does not match are null."""
    groups = pc.extract_regex(text, pattern)
    return dict(zip((field.name for field in groups.type), groups.flatten(), strict=True))


def _number(text: Any, absent: float = 0.0) -> np.ndarray:
    digits = pc.if_else(pa.array(matches(text, r"\d")), pc.utf8_ltrim(pc.replace_substring(text, ",", "."), "+"), None)
    return np.nan_to_num(digits.cast(pa.float64()).to_numpy(zero_copy_only=False), nan=absent)


def _durations(text: Any) -> np.ndarray:
    fields = _fields(text, _DURATION)
    clock = 3600 * _number(fields["hour"]) + 60 * _number(fields["minute"]) + _number(fields["second"])
    unit = fields["unit"].to_pandas().map(_UNITS).fillna(0).to_numpy(float)
    seconds = _number(fields["count"]) * unit + np.where(matches(fields["sign"], "-"), -clock, clock)
    return np.where(matches(text, _DURATION) & matches(text, r"\d"), seconds / _SECONDS_A_DAY, np.nan)


def _time_of_day(fields: dict[str, Any]) -> np.ndarray:
    """In days, from midnight in UTC."""
    hour, has_half = _number(fields["hour"]), matches(fields["half"], "m")
    is_valid = hour < np.where(has_half, 13, 24)
    hour = np.where(has_half, hour % 12 + 12 * matches(fields["half"], "p"), hour) - _number(fields["zone_hours"])
    minute = _number(fields["minute"]) - np.where(matches(fields["zone_hours"], "-"), -1, 1) * _number(
        fields["zone_minutes"]
    )
    return np.where(is_valid, (3600 * hour + 60 * minute + _number(fields["second"])) / _SECONDS_A_DAY, np.nan)


def _days_by_order(dates: Any) -> dict[str, np.ndarray]:
    """NaN where an order gives no date. A year and a month count as its first day."""
    codes, distinct = pd.factorize(dates.to_pandas())
    plain = pd.Series(distinct, dtype=object).str.replace(r"(?<=\d)(st|nd|rd|th)", "", regex=True)
    plain = plain.str.replace(r"[a-z]+", lambda name: _MONTH_CODES[name[0]], regex=True)
    plain = plain.str.replace(r"[-/., ]+", "-", regex=True)

    def days_as(form: str) -> np.ndarray:
        parsed = pd.to_datetime(plain, format=form, errors="coerce").to_numpy("datetime64[D]")
        return np.append(np.where(np.isnat(parsed), np.nan, parsed.astype(float)), np.nan)

    months = list(map(days_as, _MONTH_FORMATS))
    return {order: np.fmax.reduce([*map(days_as, forms), *months])[codes] for order, forms in _FORMATS.items()}


def _are_seasons(text: Any) -> bool:
    """As 2010-11 and 2011-12 are."""
    fields = _fields(text, r"^\d\d(?P<first>\d\d)-(?P<second>\d\d)$")
    return bool(((_number(fields["first"]) + 1) % 100 == _number(fields["second"], -1)).all())


def kind_of(text: Any) -> Literal["date", "duration"] | None:
    """What at least half of the first filled cells are written as."""
    some = pc.utf8_lower(pc.utf8_trim_whitespace(text.drop_null()[:1000]))
    if not len(some):
        return None
    if 2 * matches(some, _LIKE_A_DATE).sum() >= len(some):
        return None if _are_seasons(some) else "date"
    return "duration" if (matches(some, _DURATION) & matches(some, r"\d")).mean() >= 0.5 else None


class Naming(NamedTuple):
    """For messages."""

    cell: Callable[[int], str]
    to_correct: str
    to_choose: str


def of_text(text: Any, known: Format, order: str | None, naming: Naming) -> Days:
    """`known` has the kind, and any order that the model's own table had; a user's `order` comes before that."""
    encoded = pc.utf8_lower(
        pc.replace_substring_regex(pc.utf8_trim_whitespace(text), r"[\s\p{Zs}]+", " ")
    ).dictionary_encode()
    distinct, codes = encoded.dictionary, pc.fill_null(encoded.indices, -1).to_numpy()
    cell = lambda is_marked: naming.cell(int(np.append(is_marked, False)[codes].argmax()))
    if known.days == "duration":
        readings, zone = {"": _durations(distinct)}, None
    else:
        fields = _fields(distinct, _DATE)
        clock, has_zone = _time_of_day(fields), matches(fields["zone"], ".")
        if has_zone.any() and (is_bare := matches(fields["hour"], ".") & ~has_zone).any():
            raise InputError(f"{cell(is_bare)} has no time zone, but other cells do. Write them all one way.")
        readings = {each: days + clock for each, days in _days_by_order(fields["date"]).items()}
        zone = _OFFSETS if matches(fields["zone"], "[1-9]").any() else "UTC" if has_zone.any() else LOCAL
        # A year of four digits, or a month's name, settles a cell by itself.
        is_settled = np.isfinite(list(readings.values())).sum(0) == 1
        is_settled &= matches(distinct, rf"^\d{{4}}|{_NAME}")
        settled = np.fmax.reduce(list(readings.values()))
        readings = {each: np.where(is_settled, settled, values) for each, values in readings.items()}
        if is_settled.all():
            readings = {"": settled}
    if order not in readings and known.order in readings:
        order = known.order
        is_bad = np.isnan(readings[order]) & np.isfinite(list(readings.values())).any(0)
        if is_bad.any():
            raise InputError(
                f"{cell(is_bad)} is no date in the order {order}, which the model's own rows had. {naming.to_choose}"
            )
    readings = {order: readings[order]} if order in readings else readings
    whole = {each: values for each, values in readings.items() if np.isfinite(values).all()}
    if not whole:
        is_bad = min((np.isnan(values) for values in readings.values()), key=np.count_nonzero)
        raise InputError(f"{cell(is_bad)} is not a {known.days} like the column's others. {naming.to_correct}")
    (chosen, values), *others = whole.items()
    for _, other in others:
        differs = other != values
        if differs.any():
            first = np.append(differs, False)[codes].argmax()
            both = f"{as_text(values[codes[first]])} or {as_text(other[codes[first]])}"
            raise InputError(f"{cell(differs)} could be {both}. {naming.to_choose}")
    order = None if others else chosen or None
    return Days(np.append(values, np.nan)[codes], Format(days=known.days, order=order, zone=zone))
