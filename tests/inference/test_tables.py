"""What `predict` reads and writes. The workers run in this process, since starting them is slow."""

import datetime
import pickle
from collections import defaultdict
from dataclasses import replace
from decimal import Decimal
from itertools import islice, pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sklearn  # noqa: F401 (a worker keeps it out of a process that doesn't have it yet)

from raygpu import data, volumes
from raygpu.data import TextOptions
from raygpu.data.reading import opened
from raygpu.errors import DataError, RunLost, StorageError
from raygpu.inference import ModelError, predict
from raygpu.inference.batch import sizing
from raygpu.inference.batch.crew import Crew
from raygpu.inference.batch.destination import Destination
from raygpu.inference.batch.messages import Seating, Segment
from raygpu.inference.batch.worker import Worker
from raygpu.train import XGBoost
from raygpu.train.protocols import WorkerLost
from tests.inference.models import pyfunc, taking

NUMBERS = pa.table({"n": np.arange(1000)})
OUTS = ["folder", "file.parquet", "file.csv", "table.delta"]

pytestmark = pytest.mark.usefixtures("adult", "driver")


def work_here(crew, job, pieces, *_):
    """The last piece first, as may well be. Every other worker can't reach the output."""
    for piece in reversed(pieces):
        own = replace(job, beacon=job.beacon and job.beacon.parent / "unseen") if piece % 2 else job
        worker = Worker(own, Seating("cpu", defaultdict(int)))
        for batch in worker(pa.table({"item": [piece]})):
            yield pickle.loads(batch["message"][0].as_py())


@pytest.fixture(autouse=True)
def out(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(Crew, "work", work_here)
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture(scope="module")
def doubler(tmp_path_factory):
    return pyfunc(tmp_path_factory.mktemp("doubler"), lambda rows: rows["n"] * 2, taking(n="long"))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", OUTS)
def test_each_format_has_the_rows_in_order_and_nothing_is_left_beside_it(doubler, out, name):
    found = predict(doubler, NUMBERS, out / name, batch_size=64)
    assert data.read_arrow(out / name).to_pydict() == {
        "n": list(range(1000)),
        "prediction": list(range(0, 2000, 2)),
    }
    assert (found.rows, found.columns, found.path) == (1000, ["prediction"], str(out / name))
    assert [path.name for path in out.iterdir()] == [name]


@pytest.mark.parametrize("name", ["folder", "file.parquet"])
def test_the_inputs_columns_keep_their_types_and_values(doubler, out, tmp_path, name):
    rows = pa.table(
        {
            "big": pa.array([2**62 + 1, None] * 50),
            "n": pa.array(range(100), pa.int8()),
            "text": pa.array(["007", None] * 50, pa.large_string()),
            "kind": pa.array(["a", "b"] * 50).dictionary_encode(),
            "price": [Decimal("1.10"), None] * 50,
            "at": pa.array([1, 2] * 50, pa.timestamp("ns", "Europe/Oslo")),
            "day": [datetime.date(2024, 2, 29), None] * 50,
            "nested": [{"tags": ["x"]}, None] * 50,
        }
    )
    pq.write_table(rows, tmp_path / "rows.parquet", row_group_size=30)
    predict(doubler, tmp_path / "rows.parquet", out / name, batch_size=7)
    written = pq.read_table(out / name).drop_columns("prediction")
    assert written.schema == pq.read_schema(tmp_path / "rows.parquet")
    assert written.to_pylist() == rows.to_pylist()


@pytest.mark.parametrize("name", OUTS)
def test_a_type_that_differs_between_batches_is_widened(out, tmp_path, name):
    def answer(rows):
        return [None if n < 100 else n + 0.5 if 600 <= n < 700 else n for n in rows["n"]]

    predict(pyfunc(tmp_path / "model", answer), NUMBERS, out / name, batch_size=50)
    assert data.read_arrow(out / name)["prediction"].to_pylist() == answer(NUMBERS.to_pydict())


@pytest.mark.parametrize("name", OUTS)
def test_a_failure_leaves_the_old_output_as_it_was(doubler, out, tmp_path, name):
    model = pyfunc(tmp_path / "model", lambda rows: rows["n"].astype(int if rows["n"][0] else str))
    with pytest.raises(ModelError, match="one type for some rows"):
        predict(model, NUMBERS, out / name)
    assert not contents(out)
    predict(doubler, NUMBERS[:10], out / name)
    before = contents(out)
    with pytest.raises(StorageError, match="--overwrite"):
        predict(doubler, NUMBERS, out / name)
    with pytest.raises(ModelError):
        predict(model, NUMBERS, out / name, overwrite=True)
    assert contents(out) == before
    predict(doubler, out / name, out / name, overwrite=True, prefix="again_")
    assert data.read_arrow(out / name).column_names == ["n", "prediction", "again_prediction"]


def test_only_a_finished_prediction_clears_anothers_files(doubler, out):
    theirs = Destination.checked(out / "a", None, False).new_beacon("another")
    with pytest.raises(DataError):
        predict(doubler, pa.table({"m": [1]}), out / "a")
    assert theirs.kind() == "file"
    predict(doubler, NUMBERS, out / "a")
    assert [path.name for path in out.iterdir()] == ["a"]


def test_a_missing_or_clashing_column_is_named(adult, doubler, out):
    with pytest.raises(DataError, match=r"lacks 1 of the model's columns: 'age'.*mean 'Age'"):
        predict(adult.folder, adult.rows.rename(columns={"age": "Age"}), out / "a")
    with pytest.raises(DataError, match=r"already has a column 'probability_>50K'.*--prefix"):
        predict(adult.folder, adult.rows.assign(**{"probability_>50K": 0}), out / "a")
    with pytest.raises(DataError, match="already has a column 'prediction'"):
        predict(doubler, NUMBERS.append_column("prediction", NUMBERS["n"]), out / "a")


def test_columns_chooses_what_a_model_with_no_names_is_given(out, tmp_path):
    model = pyfunc(tmp_path / "model", lambda rows: rows.to_numpy())
    rows = pa.table({"id": ["x"], "a": [1], "b": [2]})
    predict(model, rows, out / "a", columns=["b", "a"])
    assert data.read_arrow(out / "a").to_pylist() == [{**rows.to_pylist()[0], "prediction": [2, 1]}]
    with pytest.raises(DataError, match="which CSV can't"):
        predict(model, rows, out / "a.csv", columns=["b", "a"])


@pytest.mark.parametrize("name", ["folder", "file.parquet", "table.delta"])
def test_an_empty_table_gets_the_columns_of_a_full_one(adult, out, name):
    rows = pa.table(adult.rows[:9])  # in pandas 2, a text column with no rows has no type
    predict(adult.folder, rows, out / f"full-{name}")
    assert predict(adult.folder, rows[:0], out / name).rows == 0
    assert data.read_arrow(out / name) == data.read_arrow(out / f"full-{name}")[:0]


def test_text_is_typed_as_it_was_in_training(out, tmp_path):
    """Alone, the codes here would be numbers, NA and N/A gaps, and -999 a very low level."""
    lines = [
        f"{code},{region},{level},{code == '10'}{region in ('NA', 'N/A')}{level == 1}"
        for code in ("010", "10", "A7")
        for region in ("NA", "US", "N/A", "")
        for level in (-999, 1, 2)
    ]
    (train := tmp_path / "train.csv").write_text("\n".join(["code,region,level,y", *lines * 20]))
    text = TextOptions(missing=["-999"], text_columns=["region"])
    result = XGBoost(train, "y", rounds=5, text=text, track=False).fit()
    (rows := tmp_path / "rows.csv").write_text("code,region,level\n10,NA,-999\n10,N/A,1\n")
    predict(result, rows, out / "a")
    typed = pd.DataFrame({"code": "10", "region": ["NA", "N/A"], "level": [None, 1]})
    expected = pd.concat([typed, result.predict(typed)], axis=1)
    pd.testing.assert_frame_equal(data.read_arrow(out / "a").to_pandas(), expected)
    assert list(expected["prediction"]) == ["TrueTrueFalse", "TrueTrueTrue"]


def test_a_signature_keeps_codes_as_text(out, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("code\n10\n11\n")
    predict(
        pyfunc(tmp_path / "m", lambda rows: rows["code"] + "!", taking(code="string")),
        rows,
        out / "a",
    )
    assert data.read_arrow(out / "a")["prediction"].to_pylist() == ["10!", "11!"]


@pytest.mark.parametrize("name", ["folder", "file.parquet"])
def test_after_a_death_only_the_unfinished_pieces_are_done_again(out, tmp_path, monkeypatch, name):
    asked = []

    def die_after_three_segments(crew, job, pieces, *_):
        asked.append(pieces)
        segments = (each for each in work_here(crew, job, pieces) if isinstance(each, Segment))
        yield from islice(segments, 3)
        raise WorkerLost("a worker died")

    def answer(rows):  # two segments to a piece
        return [None if n % 250 < 50 else n for n in rows["n"]]

    monkeypatch.setattr(Crew, "work", die_after_three_segments)
    predict(pyfunc(tmp_path / "model", answer), NUMBERS, out / name, batch_size=50)
    assert data.read_arrow(out / name)["prediction"].to_pylist() == answer(NUMBERS.to_pydict())
    assert asked == [[0, 1, 2, 3], [0, 1, 2], [0, 1], [0]]


def test_workers_that_always_die_are_given_up_on(doubler, out, monkeypatch):
    def die(*_):
        raise WorkerLost("a worker died")
        yield

    monkeypatch.setattr(Crew, "work", die)
    with pytest.raises(RunLost, match="3 times in a row, a worker died"):
        predict(doubler, NUMBERS, out / "a")
    assert not contents(out)


@pytest.mark.parametrize("group", [7, 100, 5000])
@pytest.mark.parametrize("workers", [1, 3, 8])
def test_ranges_cover_the_rows_once_and_evenly(tmp_path, group, workers):
    pq.write_table(NUMBERS, tmp_path / "rows.parquet", row_group_size=group)
    with opened(tmp_path / "rows.parquet", None, None) as table:
        ranges = sizing.ranges(table, workers)
    assert (len(ranges), ranges[0][0], ranges[-1][1]) == (workers, 0, 1000)
    assert all(one[1] == other[0] for one, other in pairwise(ranges))
    assert max(stop - start for start, stop in ranges) <= 1.5 * 1000 / workers


def test_large_cells_make_small_blocks():
    with opened(pa.table({"image": [bytes(2**20)] * 4}), None, None) as table:
        assert 16 <= sizing.block_rows(table) <= 32


@pytest.mark.backend
@pytest.mark.parametrize("name", OUTS)
def test_all_three_may_be_in_a_bucket(doubler, bucket, name):
    volumes.copy(doubler, f"{bucket}/model")
    data.write(NUMBERS, f"{bucket}/rows")
    predict(f"{bucket}/model", f"{bucket}/rows", f"{bucket}/{name}")
    assert data.read_arrow(f"{bucket}/{name}")["prediction"].to_pylist() == list(range(0, 2000, 2))
