"""A small generated example: calibrating sensors."""

from typing import NamedTuple

import numpy as np
import pandas as pd

# The example's sizes, which are arbitrary: sensors, rows of each, new sensors, and support rows.
_SENSORS, _ROWS, _NEW_SENSORS, _SHOTS = 100, 40, 3, 10


class Example(NamedTuple):
    """Holds the table to fit on, and the support and query rows of the new sensors."""

    sensors: pd.DataFrame
    support: pd.DataFrame
    query: pd.DataFrame


def example(seed: int = 0) -> Example:
    """Makes up the readings of 100 sensors, and of three new ones.

    Each sensor turns a `voltage` and a `temperature` into a `concentration` in its own way. Its
    `latitude`, `longitude` and `serial` say nothing about that, but let a model recognise it.

    Args:
        seed: The seed of the random numbers.

    Returns:
        Three DataFrames, which are the table to fit on and the new sensors' support and query rows.

    Example:
        >>> from metadeconf import auto
        >>> sensors, support, query = auto.example()
        >>> sensors.sensor.nunique(), query.sensor.nunique()
        (100, 3)
    """
    random = np.random.default_rng(seed)
    count = _SENSORS + _NEW_SENSORS
    gain, bend, drift = random.uniform(-1, 1, (3, count, 1))
    voltage, temperature = (
        random.uniform(0, 5, (count, _ROWS)),
        random.normal(20, 6, (count, _ROWS)),
    )
    concentration = (
        400
        + (40 + 30 * gain) * (voltage - 2.5)
        + 60 * bend * np.sin(2 * voltage)
        + 5 * drift * (temperature - 20)
        + random.normal(0, 5, voltage.shape)
    )
    columns = {
        "sensor": np.array([f"S{number:03}" for number in range(count)])[:, None],
        "serial": np.array([f"K-{number}" for number in random.permutation(count) + 100])[:, None],
        "latitude": random.uniform(47, 55, (count, 1)).round(4),
        "longitude": random.uniform(6, 15, (count, 1)).round(4),
        "voltage": voltage.round(2),
        "temperature": temperature.round(1),
        "concentration": concentration.round(1),
    }
    table = pd.DataFrame(
        {name: np.broadcast_to(cells, voltage.shape).ravel() for name, cells in columns.items()}
    )
    new, early = table.index >= _SENSORS * _ROWS, table.index % _ROWS < _SHOTS
    parts = table[~new], table[new & early], table[new & ~early].drop(columns="concentration")
    return Example._make(part.reset_index(drop=True) for part in parts)
