"""No sample is dropped, repeated or misaligned without a word: shared times, odd orders, interruptions."""

import numpy as np
import pandas as pd
import pytest
import reference
import xarray as xr
from numpy.testing import assert_allclose

import streampca as sp
from streampca.solvers.state import StatePolicy

# So few digits come back from a CSV file bit for bit.
VALUES = (reference.decaying(40, 3) + np.array([0, 10, 100])).round(9)


def table(days, first):
    frame = pd.DataFrame(VALUES[first : first + len(days)], columns=list("abc"))
    return frame.assign(date=pd.Timestamp("2020") + pd.to_timedelta(days, "D"))


def run(times, first):
    return xr.DataArray(VALUES[first : first + len(times)], {"time": times}, ("time", "x"), name="u")


def assert_holds(model, *parts):
    values = np.concatenate([part[list("abc")].dropna() if hasattr(part, "iloc") else part for part in parts])
    assert model.n_samples_seen_ == len(values)
    assert_allclose(model.mean_, values.mean(axis=0), atol=1e-12)
    reference.assert_within(model, reference.eigenvalues(values), 1e-9)


@pytest.fixture
def write(tmp_path):
    def written(name, data):
        path = tmp_path / name
        data.to_csv(path, index=False) if path.suffix == ".csv" else data.to_netcdf(path)
        return path

    return written


def test_columns_that_variables_reorders():
    frame = pd.DataFrame(VALUES, columns=list("abc"))
    model = sp.PCA(2, variables=list("cab")).fit(iter([frame[:20], frame[20:]]))
    assert_holds(model, VALUES[:, [2, 0, 1]])


@pytest.mark.parametrize("days", [[2, 3, 4], [2], [0, 1, 2], [2, 2, 3]])
def test_new_table_with_other_rows_of_the_same_dates(tmp_path, write, days):
    old, new = table([0, 1, 2], 0), table(days, 10)
    model = sp.PCA(2).fit(write("a.csv", old)).update(write("b.csv", new))
    assert_holds(model.update(tmp_path / "b.csv").update(tmp_path), old, new)
    (tmp_path / "a.csv").unlink()
    write("b.csv", new := table([*days, 9], 10))
    assert_holds(model.update(tmp_path), old, new)


def test_exports_that_overlap_count_once(tmp_path, write):
    whole = table([0, 1, 2, 2, 3, 4], 0)
    model = sp.PCA(2).fit(write("a.csv", whole[:4]))
    with pytest.raises(sp.InputError, match=r"b\.csv.* changed.*a\.csv"):
        model.update(write("b.csv", whole[1:].assign(a=[9, *whole.a[2:]])))
    assert_holds(model.update(write("b.csv", whole[1:])).update(tmp_path), whole)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize("together", [True, False])
def test_tables_of_the_same_dates_grow_in_turn(tmp_path, write, how, together):
    tables = {"a.csv": table([0, 1, 2, 3, 3, 4], 0), "b.csv": table([0, 1, 2, 3, 4, 4], 10)}
    tables["a.csv"].loc[1, list("abc")] = np.nan
    paths, lengths = [write(name, frame[:3]) for name, frame in tables.items()], dict.fromkeys(tables, 3)
    model = sp.PCA(2).fit(paths) if how == "fit" else sp.PCA(2).partial_fit(paths[0]).partial_fit(paths[1])
    for name, length in (("b.csv", 4), ("a.csv", 4), ("a.csv", 6), ("b.csv", 6)):
        path, lengths[name] = write(name, tables[name][:length]), length
        model.update(tmp_path if together else path)
        assert_holds(model, *(tables[name][:length] for name, length in lengths.items()))


def test_shared_dates_that_cannot_be_compared_are_refused(write):
    old, new = table([0, 1, 2], 0), table([2, 3, 4], 10)
    both, from_file = pd.concat([old, new], ignore_index=True), sp.PCA(2).fit(path := write("a.csv", old))
    path.unlink()
    for model, data in (
        (from_file, write("b.csv", new)),
        (sp.PCA(2).fit(old), new),
        (sp.PCA(2).fit(table([0, 2, 2], 0).set_index("date")), new.set_index("date")),
        (sp.PCA(2).fit(run(range(9), 0)), run(range(4), 10)),
    ):
        with pytest.raises(sp.InputError, match="partial_fit"):
            model.update(data)
    assert_holds(from_file.partial_fit(path.with_name("b.csv")).update(path.parent), both)
    assert_holds(sp.PCA(2).fit(old).update(both), both)
    assert_holds(sp.PCA(2).fit(iter([old, new])).update(both), both)


@pytest.mark.parametrize("steps", [4, 12])
def test_another_run_on_the_same_counter_is_refused(write, steps):
    first, second = run(range(9), 0), run(range(steps), 10)
    for old, new in ((first, second), (write("1.nc", first), write("2.nc", second))):
        with pytest.raises(sp.InputError):
            sp.PCA(2).fit(old).update(new)


def test_file_that_revises_times_of_one_left_out(write):
    times = pd.date_range("2020", periods=8)
    old, new = run(times[:5], 0), run(times[4:], 10)
    model = sp.PCA(2).fit(write("1.nc", old))
    with pytest.raises(sp.InputError, match="revised='keep'"):
        model.update(path := write("2.nc", new))
    assert_holds(model.update(sp.open(path, duplicates="first")), old, new[1:])


def test_name_of_a_moved_file_is_used_again(tmp_path, write):
    old, new = (frame.drop(columns="date") for frame in (table(range(9), 0), table(range(4), 10)))
    model = sp.PCA(2).fit(inbox := write("inbox.csv", old))
    model.update(inbox.rename(tmp_path / "done.csv"))
    with pytest.raises(sp.InputError, match=r"inbox\.csv has changed"):
        model.update(write("inbox.csv", new))
    assert_holds(model.update(tmp_path).update(tmp_path), old, new)


def test_original_grows_after_its_copy_was_read(write):
    frame = table(range(12), 0).drop(columns="date")
    model = sp.PCA(2).fit(write("a.csv", frame[:9])).update(write("copy.csv", frame[:9]))
    assert_holds(model.update(write("a.csv", frame)), frame)


@pytest.mark.parametrize("merged", [False, True])
def test_no_model_saves_over_another_update(tmp_path, merged):
    sp.SparsePCA(1, n_nonzero=2).fit(VALUES[:20]).save(path := tmp_path / "model.nc")
    late, other = sp.load(path), sp.SparsePCA(1, n_nonzero=2).fit(VALUES[30:])
    sp.load(path).partial_fit(VALUES[20:30]).save(path)
    with pytest.raises(sp.InputError, match="replaced since"):
        (sp.merge([late, other]) if merged else late.partial_fit(VALUES[30:])).save(path)


def interrupt(monkeypatch, action):
    def stop(*args, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StatePolicy, "compact", stop)  # by now the rows are in the state
        action()


@pytest.mark.parametrize("solver", ["auto", "covariance", "incremental"])
@pytest.mark.parametrize("half_life", [None, 10])
def test_interrupted_solve_loses_nothing(monkeypatch, solver, half_life):
    model = sp.PCA(2, solver=solver, half_life=half_life).fit(VALUES[:20])
    interrupt(monkeypatch, model.partial_fit(VALUES[20:30]).partial_fit(VALUES[30:]).components)
    weights = half_life and 0.5 ** (np.arange(40)[::-1] / half_life)
    reference.assert_within(model, reference.eigenvalues(VALUES, weights=weights), 1e-9)


def test_interrupted_update_can_be_run_again(monkeypatch):
    data = run(pd.date_range("2020", periods=40), 0)
    model = sp.PCA(2).fit(data[:20])
    monkeypatch.setattr("streampca.solvers.stream.SMALL_BATCH", 1)
    interrupt(monkeypatch, lambda: model.update(data).components())
    assert_holds(model.update(data), data)


@pytest.mark.parametrize("days", [np.arange(30) // 3, np.arange(30)[::-1], np.arange(30) * 7 % 10])
def test_lag_in_steps_leaves_the_newest_times(write, days):
    frame = table(days, 0)
    model = sp.PCA(2).update(path := write("a.csv", frame), lag=2)
    assert_holds(model, frame[days <= days.max() - 2])
    assert_holds(model.update(path), frame)


@pytest.mark.parametrize("text", ["", "a,b", "a,b,c,date\n", "a,b,c,date\n1.5,2"])
def test_file_with_no_rows_yet_holds_nothing_up(tmp_path, write, text):
    frame = table(range(12), 0)
    model = sp.PCA(2).fit(write("b.csv", frame[:6]))
    write("b.csv", frame[:9])
    for name in ("a.csv", "c.csv"):
        (tmp_path / name).write_text(text)
    assert_holds(model.update(tmp_path), frame[:9])
    with pytest.raises(sp.InputError, match="give a"):
        model.update(tmp_path / "a.csv")
    write("c.csv", frame[9:])
    assert_holds(model.update(tmp_path), frame)


@pytest.mark.parametrize("data", [table(range(9), 0), table(range(9), 0)[list("abc")], run(range(9), 0)])
def test_empty_slice_adds_nothing(data):
    model = sp.PCA(2).fit(data).update(data[:0], lag=1)
    assert model.report_.last_update.startswith("no new samples")
    assert_holds(model, data)


@pytest.mark.parametrize("rows", [slice(0), slice(10, None)])
def test_refine_with_none_of_the_samples(rows):
    data = run(range(12), 0)
    with pytest.raises(sp.InputError, match="none of"):
        sp.PCA(2).update(data, lag=2).refine(data[rows])
