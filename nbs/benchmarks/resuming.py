"""How a benchmark resumes after a stop, and shares its runs between processes.

The notebooks import this as `nbs.benchmarks.resuming`, so they are run from the root of the repository.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from medmicn_short.core.errors import InputError
from medmicn_short.core.files import write_json


def cached_json(path: Path, compute: Callable[[], Any]) -> Any:
    """The JSON in `path`, which `compute` supplies if it is not there yet."""
    if not path.exists():
        write_json(path, compute())
    return json.loads(path.read_text(encoding="utf-8"))


def run_shard(
    compute: Callable[..., Any], runs: Mapping[str, Sequence[Any]], folder: str | Path, shard: int = 0, shards: int = 1
) -> list[Any]:
    """The results of the runs whose position modulo `shards` is `shard`.

    `runs` gives each run's name and its arguments for `compute`. Every result is kept in a file, so the processes need
    not talk to each other. A last pass with one shard reads them all.
    """
    if not 0 <= shard < shards:
        raise InputError(f"shard must be at least 0 and less than shards, which is {shards}; not {shard}.")
    ours = list(runs.items())[shard::shards]
    return [cached_json(Path(folder, f"{name}.json"), partial(compute, *arguments)) for name, arguments in ours]
