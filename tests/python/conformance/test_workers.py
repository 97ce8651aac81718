from support import ROOT, run_plain


def test_a_case_that_breaks_its_worker_fails_no_other():
    code = """
        from conformance.workers import results_from_workers
        broken = False
        def case(number):
            global broken
            was_broken, broken = broken, broken or number % 3 == 0
            return number, was_broken
        def still_works():
            return not broken
        results = results_from_workers(case, range(10), 2, still_works)
        assert sorted(results) == [(n, False) for n in range(10)]
    """
    run_plain(code, cwd=ROOT / "tests" / "python")
