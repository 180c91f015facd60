"""Streaming a table changes nothing but where it is kept."""

import jax
import numpy as np
from helpers import train_args

from fsl_jax.data.feed import Feed
from fsl_jax.evaluation import inference, results
from fsl_jax.main import main
from fsl_jax.runtime import parallel
from fsl_jax.workdir import Workdir


def test_streamed_and_resident_rows_are_the_same():
    rng = np.random.default_rng(0)
    table = rng.integers(0, 256, (50, 4, 3), np.uint8)
    indices = rng.integers(0, 50, (9, 7, 2), np.int32)
    take = parallel.Mapped(lambda _, rows: parallel.gather(rows.take()))
    for limit in (0, np.inf):
        feed = Feed(table, limit)
        assert feed.streams == (limit == 0)
        taken = [take((), rows)[:7] for rows in feed.map(feed.rows, indices)]
        np.testing.assert_array_equal(taken, table[indices])


def test_a_streamed_run_equals_a_resident_one(finished_run, tmp_path, monkeypatch):
    resident, streamed = Workdir(finished_run("ssformers")), Workdir(tmp_path / "run")
    feeds, tables, make_feed, make_table = [], [], Feed.__init__, inference._table
    monkeypatch.setattr(Feed, "__init__", lambda *a: feeds.append(a[0]) or make_feed(*a))
    monkeypatch.setattr(inference, "_table", lambda *a: tables.append(make_table(*a)) or tables[-1])
    assert main(train_args("ssformers", streamed, {"data.device_gb": 1e-6})) == 0
    assert {feed.streams for feed in feeds} == {True}
    assert {type(table) for table in jax.tree.leaves(tables)} == {np.memmap}

    jax.tree.map(np.testing.assert_array_equal, *(run.trained()[1] for run in (resident, streamed)))
    first, second = (results.accuracies(run, results.read(run)[0]) for run in (resident, streamed))
    np.testing.assert_array_equal(first, second)
