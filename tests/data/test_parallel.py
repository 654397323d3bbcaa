import itertools
import os
import subprocess
import sys

import psutil
import pytest

from prefray import PrefrayError
from prefray.data.parallel import with_workers
from prefray.data.worker import Worker
from tests.helpers import CHATML, decoded, make_tokenizer, text_rows

SCRIPT = """
import itertools, os, threading
from prefray.data.parallel import with_workers

print("started")
threading.Thread(target=threading.Event().wait, daemon=True).start()
found = with_workers(lambda _: os.getpid(), itertools.count(), 2)
print(next(pid for pid in found if pid != os.getpid()) > 0)
found.close()
"""


def test_results_keep_their_order_as_workers_take_over_and_the_workers_end():
    seen, expected = set(), itertools.count()
    for number, pid in with_workers(lambda n: (n, os.getpid()), itertools.count(), 2):
        assert number == next(expected)
        seen |= {pid} - {os.getpid()}
        if len(seen) == 2:
            break
    assert not any(map(psutil.pid_exists, seen))


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [(lambda: 1 / 0, ZeroDivisionError, "zero"), (lambda: os._exit(1), PrefrayError, "died")],
)
def test_a_workers_fault_is_raised(fault, error, message):
    parent = os.getpid()
    with pytest.raises(error, match=message):
        all(with_workers(lambda _: os.getpid() == parent or fault(), itertools.count(), 1))


def test_a_script_with_threads_is_neither_forked_nor_run_again(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-W", "error", tmp_path / "script.py"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.stdout, result.stderr) == ("started\nTrue\n", "")


def test_a_worker_gives_the_tokens_that_this_process_gives(monkeypatch):
    from ray.cloudpickle import dumps

    def in_a_worker(function, items):
        worker = Worker()
        try:
            worker.ask(dumps(function))
            return [worker.ask(dumps(item)) for item in items]
        finally:
            worker.stop()

    rows, tokenizer = text_rows(300), make_tokenizer("{{ strftime_now('%Y') }}" + CHATML)
    expected = decoded(rows, tokenizer, chat_template=True, date="2019-01-01")
    monkeypatch.setattr("prefray.data.table.parallel_map", in_a_worker)
    assert decoded(rows, tokenizer, chat_template=True, date="2019-01-01") == expected
