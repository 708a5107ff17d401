"""`accumulate` and `apply_calibrator` give the in-memory results in each query engine."""

import os
from collections import namedtuple

import duckdb
import numpy as np
import polars as pl
import pytest
from samples import make_binary, make_multiclass

import calibrant as cb

pytestmark = [
    pytest.mark.xdist_group("servers"),
    pytest.mark.filterwarnings(
        "ignore::ResourceWarning", "ignore::FutureWarning:pyspark", "ignore::DeprecationWarning:pyspark"
    ),
]
SCORE_COLUMN = 'p "1".x`'  # needs quoting or renaming in every engine
Engine = namedtuple("Engine", ["from_polars", "to_polars"])


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture(params=["polars", "pandas", "duckdb", "dask", "spark"])
def engine(request, tmp_path):
    """The conversions between a Polars frame and a table of each engine."""
    if request.param == "polars":
        return Engine(pl.DataFrame.lazy, pl.LazyFrame.collect)
    if request.param == "pandas":
        return Engine(pl.DataFrame.to_pandas, pl.from_pandas)
    if request.param == "duckdb":
        return Engine(lambda frame: duckdb.from_arrow(frame.to_arrow()), lambda relation: relation.pl())
    if request.param == "dask":
        request.getfixturevalue("client")
        import dask.dataframe as dd

        return Engine(
            lambda frame: dd.from_pandas(frame.to_pandas(), npartitions=11),
            lambda frame: pl.from_pandas(frame.compute()),
        )
    session = request.getfixturevalue("spark_session")

    def to_spark(frame):
        frame.write_parquet(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet")
        return session.read.parquet(str(path)).repartition(3)

    return Engine(to_spark, lambda frame: pl.DataFrame(frame.toArrow()))


def make_table():
    probs, y, _ = make_binary(6000)
    return pl.DataFrame({"id": range(6000), SCORE_COLUMN: probs, "y": y, "group": ["a", "b", "c"] * 2000, "w": 1.0 + y})


def test_accumulate_by_group_matches_in_memory_results(engine):
    frame = make_table()
    groups = cb.accumulate(engine.from_polars(frame), SCORE_COLUMN, "y", by="group", sample_weight="w")
    assert list(groups) == ["a", "b", "c"]
    rows = frame.filter(group="b")
    assert groups["b"].ece() == pytest.approx(cb.ece(rows[SCORE_COLUMN], rows["y"], sample_weight=rows["w"]))
    expected = cb.calibration_error(rows[SCORE_COLUMN], rows["y"], sample_weight=rows["w"])
    assert groups["b"].calibration_error().estimate == pytest.approx(expected.estimate, rel=1e-3)


def test_accumulate_and_apply_with_multiclass_match_in_memory_results(engine):
    probs, y, _ = make_multiclass(900, 3)
    names = ["x", "y", "z"]
    frame = pl.DataFrame(probs, schema=names).with_columns(label=np.array(names)[y], id=np.arange(900))
    accumulator = cb.accumulate(engine.from_polars(frame), names, "label", classes=names)
    assert accumulator.log_loss() == pytest.approx(cb.log_loss(probs, y))
    calibrator = cb.Calibrator(classes=names).fit(probs, frame["label"])
    result = engine.to_polars(cb.apply_calibrator(calibrator, engine.from_polars(frame), names)).sort("id")
    assert result.select("^calibrated_.$").to_numpy() == pytest.approx(calibrator.predict_proba(probs))


def test_apply_calibrator_with_binary_scores_appends_column_or_raises_on_null(engine):
    frame = make_table()
    calibrator = cb.Calibrator().fit(frame[SCORE_COLUMN], frame["y"])
    result = engine.to_polars(cb.apply_calibrator(calibrator, engine.from_polars(frame), SCORE_COLUMN)).sort("id")
    assert result.drop("calibrated").equals(frame)
    expected = calibrator.predict_proba(frame[SCORE_COLUMN])[:, 1]
    assert result["calibrated"].to_numpy() == pytest.approx(expected, abs=1e-9)
    invalid = engine.from_polars(frame.with_columns(frame[SCORE_COLUMN].scatter(5, None)))
    with pytest.raises(Exception, match="NaN"):
        engine.to_polars(cb.apply_calibrator(calibrator, invalid, SCORE_COLUMN))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (SCORE_COLUMN, None, "NaN probability"),
        (SCORE_COLUMN, 1.5, "outside"),
        ("y", None, "Missing label"),
        ("y", 2, "not 0/1"),
        ("group", None, "missing values"),
    ],
)
def test_accumulate_with_invalid_value_raises_same_error_in_every_engine(engine, column, value, message):
    frame = make_table()
    invalid = engine.from_polars(frame.with_columns(frame[column].scatter(4321, value)))
    with pytest.raises(ValueError, match=message):
        cb.accumulate(invalid, SCORE_COLUMN, "y", by="group")


def test_accumulate_after_dask_worker_crash_counts_every_row_once(client, tmp_path):
    import dask.dataframe as dd

    frame, marker = make_table(), tmp_path / "killed"

    def fail_once(partition):
        if 4000 in partition["id"].to_numpy() and not marker.exists():
            marker.touch()
            os._exit(1)
        return partition

    pandas_frame = frame.to_pandas()
    dask_frame = dd.from_pandas(pandas_frame, npartitions=20).map_partitions(fail_once, meta=pandas_frame[:0])
    accumulator = cb.accumulate(dask_frame, SCORE_COLUMN, "y")
    assert marker.exists()
    assert accumulator.n == 6000
    expected = cb.calibration_error(frame[SCORE_COLUMN], frame["y"])
    assert accumulator.calibration_error().estimate == pytest.approx(expected.estimate)


def test_accumulate_with_clusters_across_partitions_matches_in_memory_results(engine):
    frame = make_table().with_columns(user="u" + (pl.col("id") % 1500).cast(pl.String))
    actual = cb.accumulate(engine.from_polars(frame), SCORE_COLUMN, "y", clusters="user").calibration_error()
    expected = cb.calibration_error(frame[SCORE_COLUMN], frame["y"], clusters=frame["user"])
    for name in ("effective_n", "low", "high"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name))


def test_accumulate_with_array_as_clusters_raises():
    with pytest.raises(ValueError, match="name of a column"):
        cb.accumulate(make_table(), SCORE_COLUMN, "y", clusters=np.arange(6000))


def test_apply_calibrator_in_duckdb_is_lazy_and_keeps_connection_and_types():
    probs, y, _ = make_multiclass(3000)
    calibrator, connection = cb.TemperatureScaling().fit(probs, y), duckdb.connect()
    connection.register("source", pl.DataFrame(probs, schema=list("abcd")).with_row_index("id").to_arrow())
    special_columns = (
        "uuid() u, '{\"a\": 1}'::JSON j, INTERVAL 1 MONTH i, ['x,', NULL, 'NULL'] l, NULL::INT n, '\\x00'::BLOB o"
    )
    connection.execute(f"CREATE TABLE scored AS SELECT *, {special_columns} FROM source")
    relation = connection.table("scored")
    calibrated = cb.apply_calibrator(calibrator, relation, list("abcd"))
    connection.execute("DELETE FROM scored WHERE id >= 2500")  # a lazy result reflects this later change
    calibrated.create("result")
    assert calibrated.types[:-4] == relation.types
    new_columns = "calibrated_0, calibrated_1, calibrated_2, calibrated_3"
    assert not connection.sql(f"SELECT * EXCLUDE ({new_columns}) FROM result EXCEPT FROM scored").fetchall()
    actual = connection.sql(f"SELECT {new_columns} FROM result ORDER BY id").pl().to_numpy()
    assert actual == pytest.approx(calibrator.transform(probs[:2500]))


def test_accumulate_and_apply_with_spark_ml_vectors_match_in_memory_results(spark_session):
    from pyspark.ml.linalg import Vectors

    for n_classes in (2, 4):
        probs, y, _ = make_multiclass(200, n_classes)
        vectors = [
            Vectors.dense(row) if index % 2 else Vectors.sparse(n_classes, range(n_classes), row)
            for index, row in enumerate(probs)
        ]
        frame = spark_session.createDataFrame(list(zip(vectors, map(float, y), strict=True)), ["probability", "label"])
        assert cb.accumulate(frame, "probability", "label").brier_score() == pytest.approx(cb.brier_score(probs, y))
        calibrator = cb.TemperatureScaling().fit(probs, y)
        rows = cb.apply_calibrator(calibrator, frame, "probability").collect()
        assert [row[-1] for row in rows] == pytest.approx(calibrator.predict_proba(probs)[:, -1])
        assert [row.probability for row in rows] == vectors
