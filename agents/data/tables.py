"""Reads the steps in a CSV or Parquet table that has a row for each time step.

A step needs its own row and the next one's observation. So a gap, a missing value or a new episode
cuts the rows into runs, and no step spans two of them.
"""

import csv
import warnings
from fnmatch import fnmatchcase
from itertools import islice, product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from rollcast.runtime.config import OneOrMore, Section
from rollcast.runtime.errors import RollcastError, not_utf8_error
from rollcast.runtime.installation.extras import require
from rollcast.runtime.user_files import normalized_name

SUFFIXES = ".csv", ".tsv", ".txt", ".parquet", ".pq"
_USUAL_NAMES = {
    "observation": ["obs*", "state*"],
    "action": ["action*", "act_*"],
    "reward": ["reward", "rewards"],
    "time": ["timestamp", "datetime", "time", "date", "step", "timestep"],
    "episode": ["episode", "episode_id", "batch", "batch_id"],
    "terminated": ["terminated", "terminal", "done"],
    "truncated": ["truncated", "timeout"],
}
_WORDS = dict.fromkeys(["true", "on", "yes"], "1") | dict.fromkeys(["false", "off", "no"], "0")
_DECIMAL = r"[+-]?(?:[1-9]\d{{0,2}}(?:[{1} ']\d{{3}})+|\d+)(?:[{0}]\d*)?"
_NUMBER = rf"(?:{_DECIMAL}|[+-]?[{{0}}]\d+)(?:e[+-]?\d+)?"
"""A number's pattern. Format it with the decimal mark, and then the thousands separator."""
_MOST_TITLE_LINES = 100


class TableConfig(Section):
    """A table's columns, by name or pattern. One that is left out is found by its usual name."""

    observation: OneOrMore[str] = []
    action: OneOrMore[str] = []
    reward: str | None = None
    time: str | None = None
    episode: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    bounds: list[tuple[float, float]] = []
    """Each action's lowest and highest value, if no environment gives them."""
    fill: bool = False
    """Whether a blank observation or action is the one before it, as in a log of changes."""
    decimal: Literal["point", "comma"] | None = None


class Table(NamedTuple):
    """A table's rows as arrays, in order of episode and time."""

    observation: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    is_step: np.ndarray
    """Whether a row is whole, and either ends its episode or leads to the next row."""
    summary: str


def read_steps(file: str, config: TableConfig, needs_reward: bool) -> Table:
    require("tables", "A table")
    try:
        frame, delimiter = _read(Path(file).expanduser(), config)
    except UnicodeDecodeError as error:
        raise not_utf8_error(file, error) from None
    except OSError as error:
        raise RollcastError(f"Cannot read {file}: {error.strerror or error}.") from None
    except (ValueError, csv.Error) as error:
        raise RollcastError(f"Cannot read {file}: {str(error).strip()}. Export it again.") from None
    try:
        return _steps(frame, config, needs_reward, delimiter)
    except ValueError as error:
        raise RollcastError(f"{file}: {error}") from None


def _read(path: Path, config: TableConfig) -> tuple[Any, str]:
    """Return the cells, by line or row, and a CSV file's delimiter. Any title is skipped."""
    import pandas as pd

    if path.suffix.lower() in (".parquet", ".pq"):
        frame = pd.read_parquet(path)
        frame = frame.reset_index(drop=not any(frame.index.names) and frame.index.dtype.kind != "M")
        frame = frame.rename(columns={"index": "timestamp"}).rename(columns=str)
        for name in [x for x in frame if any(isinstance(y, np.ndarray) for y in frame[x][:1])]:
            parts = pd.DataFrame([() if x is None else x for x in frame.pop(name)])
            frame = frame.join(parts.add_prefix(f"{name}."))
        return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row")), ""
    with path.open(encoding="utf-8-sig") as stream:
        lines = list(islice(stream, _MOST_TITLE_LINES)) or [""]
    wanted = [x for role in _USUAL_NAMES for x in _patterns(config, role)]

    def fit(choice: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([lines[choice[0]]], delimiter=choice[1], skipinitialspace=True))
        return sum(bool(_matches(x, cells)) for x in wanted), len(cells)

    header, delimiter = max(product(range(len(lines)), "\t;,"), key=fit)
    width = fit((header, delimiter))[1]
    options = {"sep": delimiter, "skipinitialspace": True, "skip_blank_lines": False}
    options["names"] = range(width + 1)  # some programs end each row with a delimiter
    cells = pd.read_csv(path, header=None, skiprows=header, dtype="string[pyarrow]", **options)
    cells = cells.apply(lambda column: column.str.strip().replace("", None))
    cells.index = pd.RangeIndex(header + 1, header + 1 + len(cells), name="line")
    if cells.empty:
        raise ValueError("it is empty")
    for line in cells.pop(width).dropna().index[:1]:
        raise ValueError(f"line {line} has more cells than its header")
    return cells[1:].set_axis(cells.iloc[0].fillna(""), axis=1).dropna(how="all"), delimiter


def _patterns(config: TableConfig, role: str) -> list[str]:
    given = getattr(config, role)
    return [given] if isinstance(given, str) else given or _USUAL_NAMES[role]


def _matches(pattern: str, names: list[str]) -> list[str]:
    """Return the names that equal `pattern`, as `Flow [l/s]` may, or else those that match it."""
    pattern = normalized_name(pattern)
    exact = [x for x in names if normalized_name(x) == pattern]
    return exact or [x for x in names if fnmatchcase(normalized_name(x), pattern)]


def _columns(config: TableConfig, role: str, names: list[str], is_needed: bool) -> list[str]:
    found = [_matches(pattern, names) for pattern in _patterns(config, role)]
    given = getattr(config, role)
    if not (all(found) if given else any(found) or not is_needed):
        raise ValueError(
            f"it has no column {_patterns(config, role)[found.index([])]!r}. Set "
            f"agent.table.{role} to some of its columns: {', '.join(map(repr, names)):.1000}."
        )
    chosen = [x for some in found for x in some] if given else next(filter(None, found), [])
    if len(set(chosen)) < len(chosen) or (chosen[1:] and role not in ("observation", "action")):
        raise ValueError(f"its {role} has too many columns: {', '.join(chosen)}. Keep each once.")
    return chosen


def _steps(frame: Any, config: TableConfig, needs_reward: bool, delimiter: str) -> Table:
    needed = ["observation", "action", *["reward"] * needs_reward]
    names = {x: _columns(config, x, list(frame), x in needed) for x in _USUAL_NAMES}
    if frame.empty:
        raise ValueError("it has no rows under its header. Export it again.")
    inputs = list(dict.fromkeys(names["observation"] + names["action"]))
    measured = list(dict.fromkeys(inputs + names["reward"] * needs_reward))
    flags = names["terminated"] + names["truncated"]
    numbers = _numbers(frame[measured + flags], config.decimal, delimiter)
    order, follows = _in_order(frame, numbers, names["episode"], names["time"])
    numbers = numbers.loc[order]
    if config.fill:
        blank = frame.loc[order, inputs].isna()
        source = blank.apply(lambda x: np.maximum.accumulate(np.arange(len(x)) * ~(x & follows)))
        numbers[inputs] = np.take_along_axis(numbers[inputs].to_numpy(), source.to_numpy(), 0)
    terminated, truncated = (
        numbers[names[x]].fillna(0).to_numpy().any(1) for x in ("terminated", "truncated")
    )
    is_whole = numbers[measured].notna().to_numpy().all(1)
    is_seen = numbers[names["observation"]].notna().to_numpy().all(1)
    goes_on = np.append(follows[1:], False) & ~terminated & ~truncated
    # An episode's last row may hold only the observation that it ended in.
    terminated = terminated | goes_on & np.roll(terminated & ~is_whole, -1)
    is_step = is_whole & (terminated | goes_on & np.roll(is_seen, -1))
    found = f"{is_step.sum():,} steps in {len(frame):,} rows"
    if 2 * is_step.sum() <= len(frame) - (terminated | truncated).sum():
        worst = numbers[measured].isna().sum()
        raise ValueError(
            f"there are only {found}. {worst.idxmax()!r} lacks a number in {worst.max():,}, and "
            f"{(~follows).sum():,} come after a gap or begin an episode. Check agent.table.time, "
            "agent.table.episode or, if a blank means no change, set agent.table.fill=true."
        )
    roles = (f"{role} {', '.join(x):.500}" for role, x in names.items() if x)
    reward = numbers[names["reward"] * needs_reward].to_numpy().sum(1)
    seen, action = (numbers[names[x]].to_numpy() for x in ("observation", "action"))
    return Table(seen, action, reward, terminated, is_step, "; ".join([found, *roles]))


def _numbers(frame: Any, decimal: str | None, delimiter: str) -> Any:
    """Convert cells to floats. A blank, or a status such as `Bad` or `#DIV/0!`, is NaN."""
    texts = frame.select_dtypes(exclude=["number", "bool"]).astype("string[pyarrow]")
    texts = texts.apply(lambda x: x.str.lower().replace(_WORDS).str.replace("\u2212", "-"))
    texts = texts.apply(lambda x: x.str.replace("[\u00a0\u202f]", " ", regex=True))
    texts = texts.apply(lambda x: x.where(x.str.match(r"[^#]*\d", na=False)))

    def fits(marks: str) -> Any:
        pattern = _NUMBER.format(*marks)
        return texts.apply(lambda x: x.str.fullmatch(pattern, na=True)).to_numpy(bool)

    def read(marks: str) -> Any:
        plain = texts.where(fitting[marks])
        plain = plain.apply(lambda x: x.str.replace(f"[{marks[1]} ']", "", regex=True))
        return (
            plain.apply(lambda x: x.str.replace(",", ".")).astype("float64[pyarrow]").astype(float)
        )

    choices = {"point": [".,"], "comma": [",."], None: [".,", ",."]}[decimal]
    fitting = {marks: fits(marks) for marks in choices}
    # A row with no number at all, such as one of units, is only missing.
    is_number = np.any(list(fitting.values()), 0) & texts.notna().to_numpy(bool)
    wrong = {marks: ~x & is_number.any(1, keepdims=True) for marks, x in fitting.items()}
    best, *others = sorted(choices, key=lambda marks: wrong[marks].sum())
    numbers = read(best)
    problem = wrong[best], "Write a number with no unit, and one decimal mark throughout"
    if others and delimiter != "," and not wrong[others[0]].any():
        differs = (read(others[0]) - numbers).abs().to_numpy(float) > 0
        problem = differs, "That may be in thousands, so set agent.table.decimal=point or comma"
    for row, column in np.argwhere(problem[0])[:1]:
        name = texts.columns[column]
        where = f"{frame.index.name} {frame.index[row]}"
        raise ValueError(f"in {where}, {name!r} is {frame[name].iloc[row]!r:.60}. {problem[1]}.")
    numbers = frame.assign(**numbers).astype(float)
    return numbers.where(np.isfinite(numbers))


def _in_order(frame: Any, numbers: Any, episode: list[str], time: list[str]) -> tuple[Any, Any]:
    """Return the rows' labels in order, and whether each is one step after the one before it."""
    import pandas as pd

    # A spreadsheet names an episode only in its first row, if its cells were merged.
    ids = pd.factorize(frame[episode[0]].ffill())[0] if episode else np.zeros(len(frame))
    keys = pd.DataFrame({"episode": ids}, frame.index)
    follows = True
    if time:
        column = frame[time[0]]
        has_no_date = column.dtype.kind == "O" and column.astype(str).str.match(r"\d\d?:").any()
        for date in _matches("date", list(frame))[:1] * bool(has_no_date):
            column = (frame[date].astype(str) + " " + column.astype(str)).rename(time[0])
            has_no_date = False
        keys["time"] = _times(column)
        is_repeat = pd.concat([keys, numbers], axis=1).duplicated()
        keys = keys[keys["time"].notna() & ~is_repeat]
        # Times repeat if clocks go back or a count restarts, and then only the file has the order.
        is_sortable = not (has_no_date or keys.duplicated().any())
        keys = keys.sort_values(["episode", *["time"] * is_sortable], kind="stable")
        gaps = keys["time"].diff()
        usual = gaps[gaps > 0].median()
        follows = gaps.between(usual / 2, usual * 1.5, inclusive="neither")
    return keys.index, ((keys["episode"].diff() == 0) & follows).to_numpy()


def _times(column: Any) -> Any:
    """Convert times to numbers. Dates have the day or the month first, whichever spans less."""
    import pandas as pd

    if column.dtype.kind in "iufmM":
        return (column - column.min()) / (pd.Timedelta(1, "s") if column.dtype.kind in "mM" else 1)
    texts = column.astype("string[pyarrow]").str.replace(r"(\d),(\d)", r"\1.\2", regex=True)
    texts = texts.where(texts.str.match(r".*\d", na=False))
    if (numbers := pd.to_numeric(texts, errors="coerce")).count() == texts.count():
        return numbers.astype(float)
    readings = []
    for options in ({"format": "ISO8601"}, {"dayfirst": True}, {}, {"format": "mixed"}):
        with warnings.catch_warnings(action="ignore"):
            readings.append(_times(pd.to_datetime(texts, errors="coerce", utc=True, **options)))
        if max(x.count() for x in readings) == texts.count() and "dayfirst" not in options:
            break
    times = min(readings, key=lambda x: (-x.count(), x.max()))
    for label in texts.index[texts.notna() & times.isna()][:1]:
        raise ValueError(
            f"in {column.index.name} {label}, {column.name!r} is {column[label]!r:.60}. Write a "
            "time such as 2024-03-31 14:05:00, or a number."
        )
    return times
