"""The helper that lets a benchmark resume. No test runs the benchmarks themselves."""

import runpy
from pathlib import Path

import pytest

import medmicn_short as ms


def test_shards_share_the_runs_and_none_is_computed_twice(tmp_path):
    run_shard = runpy.run_path(str(Path(__file__).parents[1] / "nbs/benchmarks/resuming.py"))["run_shard"]
    runs = {f"square {number}": (number, 2) for number in range(5)}
    assert [run_shard(pow, runs, tmp_path, shard, 2) for shard in (0, 1)] == [[0, 4, 16], [1, 9]]
    assert run_shard(max, runs, tmp_path) == [0, 1, 4, 9, 16]
    with pytest.raises(ms.InputError, match="less than shards"):
        run_shard(pow, runs, tmp_path, 2, 2)
