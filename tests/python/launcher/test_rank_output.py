"""What `anypu run --nproc` prints."""

import textwrap

from support import ANYPU, run

# Rank 0 fails because rank 1 has, and rank 2 has to be stopped.
JOB = """
    import fcntl, os, pathlib, signal, sys, time
    rank = os.environ["RANK"]
    signal.signal(signal.SIGTERM, signal.SIG_IGN if rank == "0" else signal.SIG_DFL)
    lock = os.open(rank + ".lock", os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_EX)
    print("hello from", rank, flush=True)
    pathlib.Path(rank + ".ready").touch()
    while len(list(pathlib.Path().glob("*.ready"))) < 3:
        time.sleep(0.01)
    if rank == "1":
        {failure}
    fcntl.flock(os.open("1.lock", os.O_RDONLY), fcntl.LOCK_SH)
    time.sleep(0.02 if rank == "0" else 100)
    raise ConnectionError("my peer is gone")
"""


def run_job(folder, failure, *options):
    (folder / "job.py").write_text(textwrap.dedent(JOB).format(failure=failure))
    return run(ANYPU, "run", "--nproc", "3", *options, "job.py", cwd=folder, status=1)


def test_lines_name_their_rank_and_the_first_ranks_traceback_comes_last(tmp_path):
    result = run_job(tmp_path, "raise KeyError('the cause')", "--prefix-output")
    assert sorted(result.stdout.splitlines()) == [f"[rank {rank}] hello from {rank}" for rank in range(3)]
    of_ranks, ending = result.stderr.split("anypu: rank 1 failed first, with status 1:\n")
    assert "[rank 0] ConnectionError: my peer is gone" in of_ranks
    assert all(line.startswith("[rank ") for line in of_ranks.splitlines())
    assert 'job.py", line 12' in ending and ending.endswith("KeyError: 'the cause'\n")


def test_a_rank_that_is_killed_is_named(tmp_path):
    errors = run_job(tmp_path, "os.kill(os.getpid(), 9)").stderr
    assert errors.endswith("anypu: rank 1 was ended by signal 9 (Killed).\n") and "elastic" not in errors


def test_a_line_that_is_written_in_pieces_stays_whole(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, time\n"
        "for piece in ('[rank 7] ', os.environ['RANK'], '\\nno end'):\n"
        "    os.write(1, piece.encode()), os.write(2, piece.encode()), time.sleep(0.4)\n"
    )
    result = run(ANYPU, "run", "--nproc", "2", "--prefix-output", "job.py", cwd=tmp_path)
    expected = [f"[rank {rank}] {line}" for rank in range(2) for line in (f"[rank 7] {rank}", "no end")]
    assert sorted(result.stdout.splitlines()) == sorted(result.stderr.splitlines()) == expected
