"""The command, `--report` and `save_snapshot`, on the simulated device, with stand-ins for PyTorch and CuPy."""

import html
import json
import os
import re
from pathlib import Path

import pytest

STAND_INS = [Path(__file__).parent / "stand_ins"]

START = """
import gpumem, multiprocessing, os, sys
from simulated_torch import OutOfMemoryError, Tensor, record_memory_history, state

def load_weights(): return Tensor(300)
def forward(): return [Tensor(100) for _ in range(5)]
def attend(): return Tensor(400)
def step(): return forward(), attend()
"""


@pytest.fixture
def run(python, tmp_path):
    """Runs a script under the launcher, and returns the result with the text of each page as `pages`."""

    def run(code, options=("--report", "run.html"), **environment):
        (tmp_path / "train.py").write_text(START + code)
        result = python("-m", "gpumem", *options, "train.py", path=STAND_INS, **environment)
        markup = r"<(script|style).*?</\1>|<[^>]*>"
        result.pages = {page.name: html.unescape(re.sub(markup, "", page.read_text(), flags=re.S)) for page in tmp_path.glob("*.html")}
        return result

    return run


def assert_shows_the_failure(page):
    """Unwinding frees the activations of `forward`, so a later snapshot would have only the weights."""
    assert "at the out-of-memory error" in page
    assert "a request for 400MiB failed" in page
    assert re.search(r"Asked by\s*attend \(train.py:7\)", page)
    assert re.search(r"500MiB .* in 5 buffers, .*\(train.py:6\)", page)
    assert "At the failure, 800MiB was reserved" in page


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("step()", 1),
        ("try: step()\nfinally: Tensor(1)", 1),
        ("try: step()\nexcept OutOfMemoryError: Tensor(1); raise ValueError", 1),
        ("try: step()\nexcept OutOfMemoryError: sys.exit(7)", 7),
        ("try: step()\nexcept OutOfMemoryError: os._exit(9)", 9),
        ("try: Tensor(2000)\nexcept OutOfMemoryError: step()", 1),
    ],
)
def test_page_is_of_the_failure_that_ends_the_script(run, ending, status):
    result = run(f"weights = load_weights(); os.chdir('/')\n{ending}")
    assert result.returncode == status
    assert_shows_the_failure(result.pages["run.html"])
    assert result.stderr.count("gpumem: the report is in") == (status != 9)


@pytest.mark.parametrize(
    ("before", "verdict"),
    [("", "Live memory peaked at 800MiB"), ("try: Tensor(2048)\nexcept OutOfMemoryError: pass\n", "a request for 2GiB failed")],
)
def test_page_is_of_the_exit_if_the_script_goes_on(run, tmp_path, before, verdict):
    result = run(f"{before}weights = load_weights(); forward(); sys.exit(3)", ["--report=run.html"])
    assert (result.returncode, result.stderr) == (3, f"gpumem: the report is in {tmp_path}/run.html\n")
    assert "train.py, at exit" in result.pages["run.html"]
    assert verdict in result.pages["run.html"]


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_each_rank_has_a_page_and_their_parent_none(run, method):
    result = run(f"""
def work(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    weights = load_weights()
    try: step() if rank else forward()
    finally: Tensor(1)
if __name__ == "__main__":
    for rank in range(2):
        child = multiprocessing.get_context({method!r}).Process(target=work, args=[rank])
        child.start(); child.join(); print(child.pid, child.exitcode)
""")
    first, first_status, second, second_status = result.stdout.split()
    assert (first_status, second_status, len(result.pages)) == ("0", "1", 2)
    assert "Live memory peaked at 800MiB" in result.pages[f"run.rank0.pid{first}.html"]
    assert_shows_the_failure(result.pages[f"run.rank1.pid{second}.html"])


@pytest.mark.parametrize(("tasks", "name"), [("8", "run.rank5.html"), ("1", "run.html")])
def test_launchers_of_one_job_write_apart(run, tasks, name):
    assert [*run("forward()", SLURM_PROCID="5", SLURM_NTASKS=tasks).pages] == [name]


def test_a_storm_of_failures_stops_writing_pages(run):
    result = run("""
from gpumem import _report
_report._FREE_SECONDS = _report._SHARE_OF_TIME = 0
weights = load_weights()
for _ in range(50):
    try: Tensor(2000)
    except OutOfMemoryError: pass
print(state.dumps)
step()
""")
    assert result.stdout == "1\n"
    assert re.search(r"a request for 400MiB failed.*Asked by\s*attend", result.pages["run.html"], re.S)


def test_a_page_that_cannot_be_written_changes_no_error(run, tmp_path):
    (tmp_path / "gone").mkdir()
    result = run("os.rmdir('gone'); weights = load_weights(); step()", ["--report", "gone/run.html"])
    assert result.returncode == 1
    assert "OutOfMemoryError: CUDA out of memory\n" in result.stderr
    assert f"could not write {tmp_path}/gone/run.html" in result.stderr
    assert "the report is in" not in result.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--report"], "and got 'train.py'"), (["--report="], "and got ''"), (["--report", "no/run.html"], "a folder that exists")],
)
def test_a_bad_name_is_refused_before_the_script_runs(run, options, words):
    result = run("print('ran')", options)
    assert (result.returncode, result.stdout) == (1, "")
    assert words in result.stderr


def test_cupy_has_a_page_too(python, tmp_path):
    code = "import cupy, simulated_machine as m; m.start(3, 1 << 30); [cupy.cuda.alloc(300 << 20) for _ in range(4)]"
    result = python("-m", "gpumem", "--report", "run.html", "-c", code, path=STAND_INS)
    page = (tmp_path / "run.html").read_text()
    assert result.returncode == 1
    assert "a request for 300MiB failed, because 900MiB of live data" in page
    assert "Live buffers over time" in page
    assert "service.(*" not in page


def saved_callers(path):
    """Returns the function that made each live buffer of a JSON snapshot, by size in MiB, and that of each request."""
    [snapshot] = json.loads(path.read_text())["snapshots"]

    def caller(record):
        frames = snapshot["sites"][record["site"]]["frames"] if "site" in record else []
        return snapshot["frames"][frames[0]]["function"] if frames else None

    live = {}
    for block in (block for segment in snapshot["segments"] for block in segment["blocks"] if block["state"] == "live"):
        size, callers = live.get(key := block.get("stitched", block["addr"]), (0, set()))
        live[key] = size + (block["size"] >> 20), callers | {caller(block)}
    return dict(live.values()), [caller(event) for event in snapshot.get("history", []) if event["action"] == "alloc"]


def test_saved_snapshot_has_stacks_while_they_are_recorded(run, tmp_path):
    name = os.fsdecode(b"-odd \xff name.json")
    result = run(
        f"""
def gap(): return Tensor(200)
def keep(): return Tensor(64)
def stitch(): return Tensor(550)
early = Tensor(2)
gpumem.save_snapshot("plain.json")
record_memory_history()
both = [(gap(), keep()) for _ in range(3)]
kept = [pair[1] for pair in both]
del both
stitched = stitch()
gpumem.save_snapshot({name!r})
""",
        [],
    )
    assert (result.returncode, result.stderr, result.pages) == (0, "", {})
    assert saved_callers(tmp_path / "plain.json") == ({2: {None}}, [])
    assert '"stitched"' in (tmp_path / name).read_text()
    assert saved_callers(tmp_path / name) == ({2: {None}, 64: {"keep"}, 550: {"stitch"}}, ["gap", "keep"] * 3 + ["stitch"])


def test_saved_history_is_as_long_as_pytorchs(run, tmp_path):
    code = "def a(): Tensor(4)\ndef b(): Tensor(4)\nrecord_memory_history(max_entries=12)\nfor _ in range(50): a(), b()\n"
    assert run(code + "gpumem.save_snapshot('saved.json')", []).returncode == 0
    assert saved_callers(tmp_path / "saved.json") == ({}, ["a", "b", "a", "b"])


def test_command_runs_with_its_arguments_and_status(python):
    command = ["-c", "from gpumem._command import main; main()"]
    assert "self-test" in python(*command, "doctor", "--driver", "sim").stdout
    missing = python(*command, "snapshot", "no such.json")
    assert (missing.returncode, "no such.json" in missing.stderr) == (1, True)


def test_the_variable_asks_for_a_page_and_no_process_takes_anothers(python, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for _ in range(2):
        python("-c", f"{START}os.chdir('elsewhere'); weights = load_weights(); step()", path=STAND_INS, GPUMEM_REPORT="run.html")
    pages = list(tmp_path.glob("run.pid*.html"))
    assert len(pages) == 2
    assert all("at the out-of-memory error" in page.read_text() for page in pages)


def test_a_snapshot_before_any_allocation_says_why_it_fails(python):
    code = "import gpumem, simulated_machine; simulated_machine.start(1); gpumem.save_snapshot('early.json')"
    assert "no GPU is in use yet" in python("-c", code, path=STAND_INS).stderr
