import itertools
import os
import subprocess
import sys
from pickle import dumps

import psutil
import pytest

from prefray import PrefrayError
from prefray.data.parallel import with_workers
from prefray.data.worker import Worker
from tests.helpers import CHATML, decoded, make_tokenizer, text_rows

PID = "__import__('os').getpid()"
SCRIPT = f"""
import itertools, os, threading
from prefray.data.parallel import with_workers

class Own(str): ...

print("started")
threading.Thread(target=threading.Event().wait, daemon=True).start()
found = with_workers(eval, itertools.cycle([{PID!r}, Own(0)]), 2)
next(pid for pid in found if pid not in (0, os.getpid()))
print(next(found))
found.close()
"""


def test_results_keep_their_order_as_workers_take_over_and_the_workers_end():
    seen, expected = set(), itertools.count()
    for number, pid in with_workers(eval, (f"{n}, {PID}" for n in itertools.count()), 2):
        assert number == next(expected)
        seen |= {pid} - {os.getpid()}
        if len(seen) == 2:
            break
    assert not any(map(psutil.pid_exists, seen))


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [("1 / 0", ZeroDivisionError, "zero"), ("__import__('os')._exit(1)", PrefrayError, "died")],
)
def test_a_workers_fault_is_raised(fault, error, message):
    with pytest.raises(error, match=message):
        all(with_workers(eval, itertools.repeat(f"{PID} == {os.getpid()} or {fault}"), 1))


def test_a_script_with_threads_is_neither_forked_nor_run_again(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-W", "error", tmp_path / "script.py"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.stdout, result.stderr) == ("started\n0\n", "")


def test_a_worker_gives_the_tokens_that_this_process_gives(monkeypatch):
    def in_a_worker(function, items):
        worker = Worker()
        try:
            worker.ask(dumps(function))
            return [worker.ask(dumps(item)) for item in items]
        finally:
            worker.stop()

    rows, tokenizer = text_rows(300), make_tokenizer("{{ strftime_now('%Y') }}" + CHATML)
    expected = decoded(rows, tokenizer, chat_template=True, date="2019-01-01")
    monkeypatch.setattr("prefray.data.convert.parallel_map", in_a_worker)
    assert decoded(rows, tokenizer, chat_template=True, date="2019-01-01") == expected
