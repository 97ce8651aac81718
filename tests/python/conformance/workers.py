"""Runs cases in forked workers, and replaces those whose device no longer works."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed

_has_run_a_case = False


def _run_unless_broken(function, item, still_works):
    global _has_run_a_case
    if _has_run_a_case and not still_works():
        return False, None
    _has_run_a_case = True
    return True, function(item)


def results_from_workers(function, items, jobs, still_works):
    """Yields each item's result as it comes. An assertion in a GPU kernel would fail all later cases of its
    worker, so that worker hands them back, and new workers take them."""
    while items:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
            futures = {pool.submit(_run_unless_broken, function, item, still_works): item for item in items}
            items = []
            for future in as_completed(futures):
                ran, result = future.result()
                if ran:
                    yield result
                else:
                    items.append(futures[future])
