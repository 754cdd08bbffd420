"""Small charts as the numbers of inline SVG: scales, ticks and paths."""

import dataclasses
import datetime
import math
from collections.abc import Iterable, Sequence
from typing import Any

LEFT, RIGHT, TOP, BOTTOM = 52, 392, 8, 218
_EPOCH = datetime.datetime(1970, 1, 1)
Pairs = Iterable[tuple[Any, Any]]


def figure(value: Any) -> str:
    if isinstance(value, str):
        return "unknown" if value == "nan" else value
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}".replace("-", "−")


def _finite(values: Iterable[Any]) -> list[float]:
    return [number for number in map(float, values) if math.isfinite(number)]


@dataclasses.dataclass(frozen=True)
class Scale:
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def of(cls, values: Iterable[Any], start: float, end: float, margin: float = 0.04) -> "Scale":
        numbers = _finite(values) or [0.0]
        low, high = min(numbers), max(numbers)
        room = margin * (high - low) or max(abs(low), 1) / 10
        return cls(low - room, high + room, start, end)

    def __call__(self, value: Any) -> float:
        share = (float(value) - self.low) / (self.high - self.low)
        return round(self.start + min(max(share, 0), 1) * (self.end - self.start), 2)

    def ticks(self) -> list[tuple[float, str]]:
        """At about five round numbers."""
        rough = (self.high - self.low) / 5.5
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        values = [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        texts = [*map(figure, values)]
        texts = texts if len(set(texts)) == len(texts) else [f"{value:.10g}" for value in values]
        return list(zip(map(self, values), texts, strict=True))


@dataclasses.dataclass
class Chart:
    """The macro `chart` draws it."""

    x: Scale
    y: Scale
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    paths: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls,
        xs: Iterable[Any],
        ys: Iterable[Any],
        x_label: str,
        y_label: str,
        levels: Sequence[str] = (),
        *,
        is_date: bool = False,
    ) -> "Chart":
        """With `levels`, x counts them from 0. A date is in days since 1970."""
        x = Scale.of([-0.4, len(levels) - 0.6] if levels else xs, LEFT, RIGHT)
        named = [(x(index), level[: 56 // len(levels)]) for index, level in enumerate(levels)]
        if is_date:
            days, form = (
                [x.low + share * (x.high - x.low) for share in (0.12, 0.5, 0.86)],
                "%Y-%m-%d" if x.high - x.low > 4 else "%m-%d %H:%M",
            )
            named = [(x(day), format(_EPOCH + datetime.timedelta(day), form)) for day in days]
        return cls(x, Scale.of(ys, BOTTOM, TOP), x_label, y_label, named or x.ticks())

    def _points(self, pairs: Pairs) -> list[str]:
        return [f"{self.x(x):g} {self.y(y):g}" for x, y in pairs if len(_finite((x, y))) == 2]

    def _add(self, steps: str, colour: str, width: float, opacity: float = 1, dashes: str = "none") -> None:
        self.paths.append({"steps": steps, "colour": colour, "width": width, "opacity": opacity, "dashes": dashes})

    def line(self, pairs: Pairs, colour: str, width: float = 1.5, dashes: str = "none") -> None:
        points = self._points(pairs)
        if len(points) > 1:
            self._add("M" + "L".join(points), colour, width, dashes=dashes)
        elif points:
            self._add(f"M{points[0]}h0", colour, 8)

    def band(self, lower: Pairs, upper: Pairs, colour: str) -> None:
        points = [*self._points(lower), *self._points(upper)[::-1]]
        if len(points) > 2:
            self._add("M" + "L".join(points) + "Z", colour, 0)
            self.paths[-1]["fill"] = colour

    def dots(self, pairs: Pairs, colour: str, width: float = 4, opacity: float = 1) -> None:
        self._add("".join(f"M{point}h0" for point in self._points(pairs)), colour, width, opacity)

    def bars(self, triples: Iterable[tuple[Any, Any, Any]], colour: str, width: float, opacity: float) -> None:
        """Upright, each from its x and its two ends."""
        ends = ((x, low, high) for x, low, high in triples if len(_finite((low, high))) == 2)
        self._add(
            "".join(f"M{self.x(x):g} {self.y(low):g}V{self.y(high):g}" for x, low, high in ends), colour, width, opacity
        )
