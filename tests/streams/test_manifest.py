"""Samples are known by their times and values: in long records, in counts, through any door."""

import copy
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import reference
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.block import Block
from streampca.manifest import Manifest
from streampca.manifest.manifest import BatchKind
from streampca.manifest.matching import Matcher
from streampca.manifest.recording import start_recording
from streampca.manifest.scan import fingerprint_vector, row_fingerprints
from streampca.model_file.records import PAGE, CompressedIntegers
from streampca.readers import read

LONG = reference.decaying(60_000, 4) + 20


def series(values, freq="h", start="2020"):
    times = pd.date_range(start, periods=len(values), freq=freq)
    return xr.DataArray(values, {"time": times}, ("time", "x"), "v")


def assert_holds(model, values, tol=1e-9):
    assert model.n_samples_seen_ == len(values)
    reference.assert_within(model, reference.eigenvalues(np.asarray(values, float)), tol)


@pytest.fixture
def npy(tmp_path):
    def written(name, values):
        np.save(path := tmp_path / f"{name}.npy", values)
        return path

    return written


@given(st.lists(st.lists(st.integers(-(1 << 62), 1 << 62) | st.integers(0, 3))))
def test_compressed_integers_round_trip(batches):
    integers = CompressedIntegers()
    for batch in batches:
        integers = integers.extended(np.array(batch, np.int64))
    assert integers.to_array().tolist() == [value for batch in batches for value in batch]


def test_compressed_integers_across_pages():
    values = np.arange(2 * PAGE + 5) ** 2
    integers = CompressedIntegers.of(values[: PAGE - 1]).extended(values[PAGE - 1 :])
    assert_array_equal(integers[PAGE - 3 : 2 * PAGE + 1], values[PAGE - 3 : 2 * PAGE + 1])


def test_the_fingerprint_vector_is_splitmix64():
    published = np.array([0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F], np.uint64)  # seed 0
    assert_allclose(fingerprint_vector(3), (1 + published / 2.0**64) * [1, -1, 1], rtol=1e-15)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2"])
def test_a_row_has_one_fingerprint_alone_and_in_a_block(dtype):
    values, vector = LONG.astype(dtype), fingerprint_vector(4)
    if values.dtype.kind == "f":
        values[3, 1], values[5, 2] = np.nan, np.inf
    alone = [row_fingerprints(values[row : row + 1], vector)[0] for row in range(9)]
    assert_allclose(alone, row_fingerprints(values, vector)[:9], rtol=1e-13)
    assert_allclose(alone, np.nan_to_num(values[:9].astype(float), posinf=0) @ vector, rtol=1e-13)


@pytest.mark.parametrize("length", [100, 20_000])
def test_consecutive_and_scattered_rows_give_the_same_sums(npy, length):
    source = read([npy("a", LONG[:length]), npy("b", LONG[length : 2 * length])])
    add = start_recording(Manifest(4), source, None).fused_sum.add
    for rows in (slice(7, length - 9), slice(length - 9, length + 30)):
        indices = np.arange(rows.start, rows.stop)
        sums = [add(None, None, Block(LONG[rows], index, slice(0, 4))) for index in (rows, indices)]
        assert_allclose(*sums, rtol=1e-12)


def test_buffered_batches_give_the_same_segment():
    buffered, flushed, kind = Manifest(4), Manifest(4), BatchKind(0, None, "float64")
    for fingerprints in LONG[:30]:
        buffered.add_batch(kind, fingerprints, None)
        flushed.add_batch(kind, fingerprints, None)
        flushed.flush()
    (first,), (second,) = buffered.flush().segments, flushed.segments
    assert_array_equal(first.sums, second.sums)


def test_an_empty_step_does_not_change_how_the_others_are_scanned():
    data = series(LONG[:41].copy())
    data[40] = np.nan  # then the first value of each row no longer shows that it is written
    for stop, waiting in ((40, 0), (41, 1)):
        model = sp.PCA(2).fit(data[:20]).update(data[:stop])
        assert_holds(model, LONG[:40])
        assert model.report_.notes.get("waiting_samples", 0) == waiting


@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram", "randomized", "incremental"])
@pytest.mark.parametrize("chunks", [(7, 50), (120, 9), (33, 17)])
def test_fingerprints_do_not_depend_on_solver_or_chunks(solver, chunks):
    data = series(reference.decaying(150, 50))
    data[:, 3] = data[20] = np.nan
    model = sp.PCA(3, solver=solver).fit(data[:120].copy(data=da.from_array(data.values[:120], chunks)))
    assert model.update(data[:, ::-1][:, ::-1]).report_.added_samples == 30
    data[77, 40] += 1e-6
    with pytest.raises(sp.InputError, match=r"1 sample\(s\), from 2020-01-04 05:00:00"):
        model.update(data)


def test_precisions_and_packing_are_doors(tmp_path):
    data = series(LONG[:200])
    packing = {
        "dtype": "int16",
        "scale_factor": np.float32(0.01),
        "add_offset": np.float32(20),
        "_FillValue": -32768,
    }
    data.to_netcdf(path := tmp_path / "packed.nc", encoding={"v": packing})
    stored = xr.load_dataset(path).v
    model = sp.PCA(2).fit(path)
    for door in (stored, stored.astype(float), stored.to_pandas().to_numpy(), sp.open(path)):
        door = series(door) if isinstance(door, np.ndarray) else door
        assert model.update(door).report_.last_update == "no new samples since 2020-01-09 07:00:00"
    assert sp.PCA(2).fit(data).update(data.astype("f4")).n_samples_seen_ == 200


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("door", [str, xr.load_dataset, lambda path: xr.load_dataset(path).drop_encoding()])
def test_hours_that_were_stored_as_float_days(tmp_path, dtype, door):
    data = series(LONG[:100])
    for name, rows, origin in (("a", slice(50), 1950), ("b", slice(50, 100), 2010)):
        data[rows].to_netcdf(
            tmp_path / f"{name}.nc", encoding={"time": {"units": f"days since {origin}-1-1", "dtype": dtype}}
        )
    model = sp.PCA(2).fit(data[:70]).update(door(tmp_path / "a.nc")).update(tmp_path)
    assert_holds(model, data)
    assert_holds(sp.PCA(2).fit(tmp_path).update(data), data)


@pytest.mark.parametrize("times", [np.arange(200) * 1e-9, np.datetime64("2024", "ns") + 2 * np.arange(200)])
def test_close_times_are_different_samples(times):
    data = xr.DataArray(LONG[:200], {"time": times}, ("time", "x"))
    assert_holds(sp.PCA(2).fit(data[:100]).update(data[100:101]).update(data[90:]), data)


def test_a_member_label_may_come_and_go():
    data = series(LONG[:60])
    assert_holds(sp.PCA(2).fit(data[:40]).update(data[:50].assign_coords(number=0)).update(data), data)


def test_stacked_members_grow_in_time():
    data = xr.concat([series(LONG[:30]), series(LONG[30:60])], pd.Index(["a", "b"], name="member"))
    first, whole = (part.stack(sample=["member", "time"]) for part in (data[:, :20], data))
    assert_holds(sp.PCA(2, dim="sample").fit(first).update(whole).update(whole), LONG[:60])


@pytest.mark.parametrize("dated", [True, False])
@pytest.mark.parametrize("how", ["fit", "update", "batches"])
def test_long_record(npy, dated, how):
    def source(values, rows, name="a"):
        return series(values)[rows] if dated else npy(name, values[rows])

    first = source(LONG, slice(50_000))
    if how == "batches":
        model = sp.PCA(2).fit(
            iter((first if dated else LONG[:50_000])[at : at + 500] for at in range(0, 50_000, 500))
        )
    else:
        model = getattr(sp.PCA(2), how)(first)
    assert_holds(model.update(source(LONG, slice(49_000, 55_000), "tail")), LONG[:55_000])
    assert_holds(model.update(source(LONG, slice(None), "copy")), LONG)
    for rows in ([20_000], [30_000, 30_001]):
        revised = LONG.copy()
        revised[rows] = revised[rows[::-1]] + 1e-3 * (len(rows) == 1)
        with pytest.raises(sp.InputError, match="changed"):
            model.update(source(revised, slice(None), "revised"))
    assert_holds(model, LONG)


def test_too_little_of_a_long_record_is_refused():
    data = series(LONG)
    model = sp.PCA(2).fit(data)
    with pytest.raises(sp.InputError, match="too few"):
        model.update(data[20_100:20_110])
    assert_holds(model.update(data[20_100:20_110], revised="keep"), LONG)


def test_long_file_split_in_three(tmp_path, npy):
    model = sp.PCA(2).fit(whole := npy("whole", LONG[:50_000]))
    whole.unlink()
    for name, rows in zip("cab", np.split(LONG, [17_123, 33_333]), strict=True):
        npy(name, rows)
    assert_holds(model.update(tmp_path), LONG)


def test_long_store_is_read_only_near_its_end(tmp_path):
    data, store = series(LONG), tmp_path / "s.zarr"
    data[:50_500].to_zarr(store, encoding={"v": {"chunks": (1000, 4)}}, consolidated=False)
    model = sp.PCA(2).fit(store)
    for start, stop in ((50_500, 50_501), (50_501, 60_000)):
        data[start:stop].to_zarr(store, append_dim="time", consolidated=False)
        assert_holds(model.update(store), LONG[:stop])
        assert "unverified_samples" not in model.report_.notes


@pytest.mark.parametrize("levels", [2, 6, 40])
@pytest.mark.parametrize("seed", range(3))
def test_equal_rows_of_counts_are_different_samples(tmp_path, npy, levels, seed):
    counts = np.random.default_rng(seed).integers(0, levels, (900, 3))
    counts[280:320] = 0  # a quiet night, across two files
    model = sp.PCA(2).fit(npy("a", counts[:300]))
    assert_holds(model.update(npy("b", counts[300:600])), counts[:600])
    assert_holds(model.update(shutil.copy(tmp_path / "a.npy", tmp_path / "copy.npy")), counts[:600])
    assert_holds(model.update(npy("b", counts[300:601])), counts[:601])
    assert_holds(model.update(npy("moved", counts[300:])).update(tmp_path), counts)


def test_file_that_rolls_on(npy):
    model = sp.PCA(2).fit(npy("last", LONG[:100]))
    for start in (30, 60, 155):
        assert_holds(model.update(npy("last", LONG[start : start + 100])), LONG[: start + 100])


def test_two_readings_are_refused(npy):
    model, random = sp.PCA(2).fit(npy("a", LONG[:100])), np.random.default_rng(0)
    for name, values in (
        ("shuffled", random.permutation(LONG[:150])),
        ("a", np.delete(LONG[:150], 80, 0)[::-1]),
    ):
        with pytest.raises(sp.InputError, match="another order"):
            model.update(npy(name, values), revised="keep")
    with pytest.raises(sp.InputError, match="changed"):
        model.update(npy("a", LONG[200:350]))
    assert_holds(model, LONG[:100])


def test_new_files_that_are_copies_count_once(tmp_path, npy):
    model = sp.PCA(2).fit(npy("a", LONG[:50]))
    npy("b", LONG[50:90]), npy("c", LONG[50:90])
    assert_holds(model.update(tmp_path), LONG[:90])


@pytest.mark.parametrize("rows_a_day", [None, 1, 3])
@pytest.mark.parametrize("counts", [False, True])
def test_files_that_share_new_samples_count_once(tmp_path, rows_a_day, counts):
    values = np.random.default_rng(0).integers(0, 3, (200, 4)) if counts else LONG[:200]
    days = rows_a_day and pd.to_datetime(np.arange(200) // rows_a_day, unit="D").rename("time")
    frame = pd.DataFrame(values, days, list("abcd"))

    def update(**files):
        for name, (start, stop) in files.items():
            frame[start:stop].to_csv(tmp_path / f"{name}.csv", index=bool(rows_a_day))
        return model.update(tmp_path).update(tmp_path)

    model = sp.PCA(2)
    assert_holds(update(log=(0, 30)), values[:30])
    assert_holds(update(log=(0, 60), backup=(0, 60)), values[:60])
    assert_holds(update(log=(0, 90), backup=(0, 80)), values[:90])
    assert_holds(update(x=(130, 200), y=(90, 150), z=(100, 120)), values)


def test_new_files_that_overlap_must_agree(tmp_path, npy):
    model, revised = sp.PCA(2).fit(npy("a", LONG[:30])), LONG[40:90].copy()
    revised[10] += 1
    npy("b", LONG[30:60]), npy("c", revised)
    with pytest.raises(sp.InputError, match=r"b\.npy and .*c\.npy share"):
        model.update(tmp_path)
    assert_holds(model, LONG[:30])


@pytest.mark.parametrize("length", [100, 20_000])
def test_counts_that_roll_on(npy, length):
    counts = np.random.default_rng(0).integers(0, 2, (length + 9000, 3))
    model = sp.PCA(2).fit(npy("0", counts[:length]))
    for start in (length // 3, length * 2 // 5):
        assert_holds(model.update(npy(start, counts[start : start + length])), counts[: start + length])


@pytest.mark.parametrize("kind", ["uniform", "rare events", "slow drift"])
def test_short_files_of_counts_are_not_taken_for_each_other(tmp_path, npy, kind):
    random, model = np.random.default_rng(0), sp.PCA(2)
    counts = {
        "uniform": random.integers(0, 3, (1200, 3)),
        "rare events": random.poisson(0.3, (1200, 3)),
        "slow drift": random.normal(0, 0.5, (1200, 3)).cumsum(axis=0).round(),
    }[kind]
    for start in range(0, 1200, 24):
        model.update(npy(start, counts[start : start + 24]))
    assert_holds(model, counts)
    assert_holds(sp.PCA(2).update(tmp_path), counts)


@pytest.mark.parametrize("sparse", [False, True])
def test_copy_that_grew_apart_may_agree_by_chance(npy, sparse):
    counts = np.random.default_rng(0).integers(0, 2, (400, 3))
    values = LONG[:400] * counts[:, :1] if sparse else counts
    model = sp.PCA(2).fit(npy("a", values[:200])).update(npy("old", values[:200]))
    model.update(npy("a", values[:300]))
    assert_holds(model.update(npy("other", np.r_[values[:200], values[300:]])), values)


def test_export_that_begins_with_the_last_row(npy):
    assert_holds(sp.PCA(2).fit(npy("a", LONG[:20])).update(npy("b", LONG[19:30])), LONG[:30])


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("quiet", [np.zeros((1, 4)), np.zeros((24, 4)), np.ones((24, 4))])
def test_second_quiet_file_may_be_a_copy_or_new(tmp_path, npy, together, quiet):
    model, first = sp.PCA(2).fit(npy("a", LONG[:20])), npy("b", quiet)
    if not together:
        model.update(first)
        first = first.rename(tmp_path / "moved.npy")
        assert_holds(model.update(tmp_path), np.r_[LONG[:20], quiet])
    second = npy("z", quiet)
    with pytest.raises(sp.InputError, match=r"z\.npy has the same values"):
        model.update(tmp_path)
    model.partial_fit([first, second] if together else second)
    assert_holds(model.update(tmp_path), np.r_[LONG[:20], quiet, quiet])


@pytest.mark.parametrize("together", [False, True])
def test_stations_whose_counts_agree_on_some_days(tmp_path, together):
    counts = np.random.default_rng(0).integers(0, 2, (3, 40, 2))
    frames = [series(rows, "D").to_pandas().set_axis(["a", "b"], axis=1) for rows in counts]
    model, lengths = sp.PCA(1), [0, 0, 0]
    for station, length in [(0, 30), (1, 30), *((n, day) for day in range(31, 41) for n in range(3))]:
        frames[station][:length].to_csv(path := tmp_path / f"{station}.csv")
        lengths[station] = length
        model.update(tmp_path if together else path)
        assert_holds(model, np.concatenate([rows[:n] for rows, n in zip(counts, lengths, strict=True)]))


def test_stations_are_not_each_compared_with_all(tmp_path, monkeypatch):
    values, calls, compare = LONG[:420].reshape(20, 21, 4), [], Matcher.compare

    def written(folder, days):
        folder.mkdir(exist_ok=True)
        for number, own in enumerate(values):
            series(own[:days]).to_pandas().set_axis(list("abcd"), axis=1).to_csv(folder / f"{number}.csv")
        return folder

    model = sp.PCA(2).fit(written(tmp_path / "a", 20))
    monkeypatch.setattr(Matcher, "compare", lambda *args: calls.append(args) or compare(*args))
    assert_holds(model.update(written(tmp_path / "a", 21)).update(written(tmp_path / "b", 21)), LONG[:420])
    assert len(calls) <= 4 * len(values)


def test_merges_know_values_in_any_order_of_features():
    frame = pd.DataFrame(LONG[:300], columns=list("abcd"))
    first, second = sp.PCA(2).fit(frame[:100]), sp.PCA(2).fit(frame[100:200][list("cadb")])
    assert_holds(sp.merge([first, second]).update(frame), LONG[:300])
    assert_holds(sp.merge([second, first]).update(frame), LONG[:300, [2, 0, 3, 1]])
    for other in (frame[50:150], frame[:100][list("cadb")]):
        with pytest.raises(sp.InputError, match="twice"):
            sp.merge([first, sp.PCA(2).fit(other)])
    with pytest.raises(sp.InputError, match="twice"):
        sp.merge([sp.PCA(2).fit(LONG[:100]), sp.PCA(2).fit(LONG[90:200])])


@pytest.mark.parametrize("data", [LONG, series(LONG)])
def test_merge_compares_only_models_that_may_share_samples(monkeypatch, data):
    models = [sp.PCA(2).fit(data[start : start + 20]) for start in range(0, 600, 20)]
    with pytest.raises(sp.InputError, match="twice"):
        sp.merge([*models, sp.PCA(2).fit(data[305:315])])
    monkeypatch.setattr("streampca.manifest.merging._check_values", None)
    monkeypatch.setattr("streampca.models.merging.same_samples", None)
    assert_holds(sp.merge(models), LONG[:600])


def test_revised_samples_are_kept_and_counted():
    data, revised = series(LONG[:60], "D"), series(LONG[:60].copy(), "D")
    revised[45:50] += 1
    model = sp.PCA(2).fit(data[:50]).update(revised, revised="keep")
    assert_holds(model, data)
    assert model.report_.last_update == "added 10 samples, to 2020-02-29; 5 revised, and left as absorbed"
    assert (model.report_.added_samples, model.report_.revised_samples) == (10, 5)


@pytest.mark.parametrize("lag", ["10D", 10, pd.Timedelta(days=10)])
def test_lag_lets_a_feed_revise_its_recent_past(tmp_path, lag):
    data, path, model = series(LONG[:80], "D"), tmp_path / "feed.nc", sp.PCA(2)
    for stop in (40, 41, 80):
        feed = data[:stop].copy()
        feed[-10:] += 5
        feed.to_netcdf(path)
        assert_holds(model.update(path, lag=lag), data[: stop - 10])
    assert "added 39 samples, to 2020-03-10; 10 wait" in repr(model)
    assert model.update(path, lag=lag).report_.last_update == "no new samples since 2020-03-10; 10 wait"
    assert_holds(model.refine(path), data[:70])
    assert_holds(model.update(path), feed)


@pytest.mark.parametrize("options", [{"lag": "soon"}, {"lag": -1}, {"revised": "drop"}, {"refine_above": 0}])
def test_bad_update_options(options):
    with pytest.raises(sp.InputError, match=next(iter(options))):
        sp.PCA(2).update(series(LONG[:9]), **options)


@pytest.mark.parametrize("door", [str, sp.open])
def test_a_line_with_no_end_waits(tmp_path, door):
    frame, path = (
        series(LONG[:40].round(3)).to_pandas().rename(columns=dict(enumerate("abcd"))),
        tmp_path / "log.csv",
    )
    lines = frame.to_csv().splitlines(True)
    path.write_text("".join(lines[:21]))
    model = sp.PCA(2).fit(path)
    for length in range(1, len(lines[31])) if door is str else [len(lines[31]) - 3]:
        path.write_text("".join(lines[:31]) + lines[31][:length])
        assert_holds(model.update(door(path)), frame[:30])
        assert model.report_.last_update.endswith("; 1 waits")
    path.write_text("".join(lines))
    assert_holds(model.update(door(path)), frame)


def test_fitted_file_with_no_last_line_end(tmp_path):
    frame, path = pd.DataFrame(LONG[:40].round(3), columns=list("abcd")), tmp_path / "table.csv"
    path.write_text(frame[:30].to_csv(index=False).rstrip())
    model = sp.PCA(2).fit(path)
    path.touch()
    assert model.update(path).report_.last_update == "no new samples"
    frame.to_csv(path, index=False)
    assert_holds(model.update(path), frame)


def test_chunk_of_true_zeros_does_not_wait(tmp_path):
    counts, store = np.random.default_rng(0).integers(1, 100, (60, 8)).astype("i2"), tmp_path / "s.zarr"
    counts[40:50, 4:] = 0
    series(counts)[:30].to_zarr(store, encoding={"v": {"chunks": (10, 4)}}, consolidated=False)
    model = sp.PCA(2).fit(store)
    series(counts)[30:].to_zarr(store, append_dim="time", consolidated=False)
    assert_holds(model.update(store), counts)


def test_dropped_samples_are_offered_once_and_added_when_mended():
    data = series(LONG[:60].copy())
    data[[5, 45], 2] = np.nan
    model = sp.PCA(2, missing="drop_samples").fit(data[:40]).update(data).update(data)
    assert (model.n_samples_seen_, model.report_.skipped_samples) == (58, 2)
    assert_holds(model.update(series(LONG[:60])), LONG[:60])
    assert model.report_.skipped_samples == 0


def test_model_file_names_no_folder(tmp_path, npy):
    sp.PCA(2).fit(npy("secret", LONG[:50])).save(path := tmp_path / "model.nc")
    with xr.open_datatree(path) as tree:
        stored = b"".join(
            array.values.tobytes() for node in tree.subtree for array in node.data_vars.values()
        )
    for text in (b"secret", tmp_path.name.encode()):
        assert text not in stored + path.read_bytes()


@pytest.mark.parametrize("how", ["same object", "pickle", "other path"])
def test_save_keeps_what_another_process_added(tmp_path, how):
    data, path = series(LONG[:90]), tmp_path / "model.nc"
    model = sp.PCA(2).fit(data[:30])
    late = pickle.loads(pickle.dumps(model)) if how == "pickle" else model
    model.save(path)
    if how == "other path":
        late = sp.load(shutil.copy(path, tmp_path / "copy.nc"))
        late.save(path)  # which it descends from
    sp.load(path).update(data[30:60]).save(path)
    with pytest.raises(sp.InputError, match="replaced since"):
        late.update(data[60:]).save(path)
    assert_holds(sp.load(path), data[:60])
    sp.PCA(2).fit(data).save(path)  # a new fit is meant to replace it


def test_threads_lose_no_sample():
    model, done = sp.PCA(2).partial_fit(LONG[:20]), threading.Event()

    def watch():
        while not done.wait(0.001):
            assert model.transform(LONG[:5]).shape == (5, 2)
            assert np.all(np.diff(model.spectrum().explained_variance) <= 0)

    with ThreadPoolExecutor(5) as pool:
        watcher = pool.submit(watch)
        try:
            list(pool.map(model.partial_fit, np.split(LONG[20:], range(20, 59_000, 20))))
        finally:
            done.set()
        watcher.result()
    assert_holds(model, LONG)


def test_copies_go_their_own_way():
    model = sp.PCA(2).partial_fit(LONG[:20]).partial_fit(LONG[20:30])
    assert_holds(copy.copy(model).partial_fit(LONG[30:60]), LONG[:60])
    assert_holds(model, LONG[:30])


@pytest.mark.parametrize("masked", [False, True])
def test_results_are_read_only(masked):
    model = sp.PCA(2).fit(reference.field(land=masked))
    for fitted in (model, pickle.loads(pickle.dumps(model)), model.rotate()):
        for array in (fitted.components_, fitted.mean_, fitted.scale_, fitted.eigensystem_.values):
            with pytest.raises(ValueError, match="read-only"):
                array[0] *= -1


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_results_do_not_follow_later_options(how):
    def results(model):
        return (
            model.transform(LONG[:9]),
            model.uncertainty("anderson").standard_error,
            model.monitor(LONG[:9]).q,
        )

    model, untouched = (getattr(sp.PCA(2), how)(LONG[:200]) for _ in range(2))
    model.set_params(standardize=True, whiten=True, n_components=1, weights=np.arange(4.0), ddof=0)
    for ours, theirs in zip(results(model), results(untouched), strict=True):
        assert_array_equal(ours, theirs)
    assert model.components().scaling == untouched.components().scaling


def test_a_zero_that_became_a_gap_is_a_revision():
    data = series(LONG[:30].copy())
    data[7, 1] = 0
    with pytest.raises(sp.InputError, match="changed"):
        sp.PCA(2).fit(data[:20]).update(data.where(data != 0))


def test_an_ensemble_does_not_merge_with_its_own_member():
    data = xr.concat([series(LONG[:30]), series(LONG[30:60])], pd.Index(["a", "b"], name="member"))
    with pytest.raises(sp.InputError, match="twice"):
        sp.merge(
            [sp.PCA(2, dim=("member", "time")).fit(data), sp.PCA(2).fit(data.sel(member="b", drop=True))]
        )
