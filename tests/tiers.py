"""Marks the tests that `make quick` leaves out: those that are `external`, and those that are `slow`.

A test is external if it needs a cluster, a server or a subprocess. That is inferred from the names that it
uses. Where they do not tell, add `@pytest.mark.external`: a test that lacks the mark and starts one fails.
"""

import inspect
import multiprocessing.process
import socket
import subprocess
import sys
from collections import Counter

import pytest

# Modules, classes, fixtures and tests that start a cluster, a server or a subprocess.
EXTERNAL = {
    *("subprocess", "multiprocessing", "Client", "LocalCluster", "ThreadedMotoServer", "ThreadingHTTPServer"),
    *("client", "s3", "test_worker_processes_can_read"),
}

# Modules and tests that take two seconds or more. `make quick ARGS=--durations=20` finds others.
SLOW = {
    "test_accuracy.py",
    "test_passes.py",
    "test_wide.py",
    "test_a_refusal_names_a_budget_that_does",
    "test_a_selection_is_fitted_and_scored",
    "test_a_stored_model_gives_the_answers_of_its_release",
    "test_announced_steps_wait",
    "test_batches_in_any_order",
    "test_both_routes_give_the_same_bits",
    "test_climatology_and_trend",
    "test_counts_are_met_where_retuning_would_cycle",
    "test_dataframe_labels_through_every_format",
    "test_each_distinct_sample_counts_once",
    "test_each_field_has_its_own_preprocessing_in_any_chunks",
    "test_em_finds_the_maximum_that_a_general_optimiser_does",
    "test_every_door_gives_one_answer",
    "test_every_door_gives_the_valid_time",
    "test_every_model_fits_one_hot_data",
    "test_every_solver_resumes_near_where_it_stopped",
    "test_every_solver_with_every_option_and_input",
    "test_exact_recovery",
    "test_false_alarms_after_each_solver",
    "test_false_alarms_on_fresh_data",
    "test_filled_values_are_nearly_as_good_as_the_true_models",
    "test_four_times_the_budget_gives_the_same_answer",
    "test_large_batches_keep_small_eigenvalues_whichever_is_ill_conditioned",
    "test_long_record",
    "test_months_since",
    "test_parquet_labels_through_every_format",
    "test_planted_rank_is_found",
    "test_scores_restore_the_climatology_and_trend",
    "test_solver_error_covers_what_truncation_costs",
    "test_the_budget_does_not_change_thresholded_modes",
    "test_the_budget_that_a_refusal_names_is_kept",
    "test_tall_data_in_several_groups_of_columns",
    "test_the_summary_suits_any_layout",
    "test_transform_stays_inside_the_budget",
    "test_truncated_state_owns_up_to_its_error_and_refines",
    "test_updates_during_appends",
    "test_wide_data_takes_soft_thresholding",
}
# Of a slow test with many cases, every eleventh is left unmarked. A prime varies all of its parameters.
SAMPLE_EVERY = 11


def _names_in(code):
    nested = (_names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*nested)


def _names_used(item):
    """The test's name, its fixtures, and the names in its code and in the functions that it names."""
    names = {item.originalname, *item.fixturenames, *_names_in(item.function.__code__)}
    for name in names & vars(item.module).keys():
        if inspect.isfunction(function := inspect.unwrap(getattr(item.module, name))):
            names |= _names_in(function.__code__)
    return names


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if not isinstance(item, pytest.Function):
            continue
        if EXTERNAL & _names_used(item):
            item.add_marker("external")
        cases[item.function] += 1
        if SLOW & {item.path.name, item.originalname} and cases[item.function] % SAMPLE_EVERY:
            item.add_marker("slow")


_started = []  # what the current test has started


def _record_calls(patch, owner, name, counts=lambda *args, **options: True):
    original = getattr(owner, name)

    def recorded(*args, **options):
        if counts(*args, **options):
            _started.append(f"{owner.__name__}.{name}")
        return original(*args, **options)

    patch.setattr(owner, name, recorded)


def _runs_python(process, args, *rest, **options):
    """Libraries run small system tools, such as `fc-list`, and those do not count."""
    return isinstance(args, list | tuple) and str(args[0]) in (sys.executable, "sh")


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    _record_calls(patch, subprocess.Popen, "__init__", _runs_python)
    _record_calls(patch, multiprocessing.process.BaseProcess, "start")
    _record_calls(patch, socket.socket, "listen")


@pytest.hookimpl(tryfirst=True)  # before the fixtures, which count too
def pytest_runtest_setup():
    _started.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if _started and not item.get_closest_marker("external"):
        pytest.fail(f"this test calls {_started[0]}: mark it with @pytest.mark.external", pytrace=False)
    return result
