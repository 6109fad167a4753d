import csv
import io
import json
import os
import re
import signal
import subprocess
import sys
from decimal import Decimal

import pytest

from eventlog import EventLog, Extend, output
from eventlog.cli import COMMANDS

EVENTLOG = [sys.executable, "-m", "eventlog"]
HOSTILE = "\x1b[2J\x9b31m\u202e\x07\r[bold]x[/nope]"
CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.fixture
def loan(cli):
    cli("append", "loan", "opened", '{"amount": 9}', "--update", '{"stage": "new", "f": {"a": 1}, "d": 0}')
    cli("append", "loan", "said", "--actor", "agent", "--update", '{"notes": {"$extend": ["hi"]}, "stage": "credit"}')
    cli("append", "loan", "said", "--update", '{"f": {"$merge": {"a": {"$remove": true}}}, "d": {"$remove": true}}')


def test_state_at_a_seq_and_at_a_printed_time(cli, loan):
    assert cli.json("show", "loan") == {"stage": "credit", "f": {}, "notes": ["hi"]}
    first = {"stage": "new", "f": {"a": 1}, "d": 0}
    assert cli.json("show", "loan", "--at", 1) == first
    assert cli.json("show", "loan", "--at", cli.json("log", "loan")[0]["time"]) == first
    assert cli.json("show", "loan", "--at", "2001-01-01") == {}
    assert cli.json("show", "loan", "--channel", "notes") == ["hi"]
    assert "no event 9" in cli.fails("show", "loan", "--at", 9)
    assert "a seq or a time" in cli.fails("show", "loan", "--at", "yesterday")


@pytest.mark.parametrize(
    ("options", "seqs"),
    [
        ([], [1, 2, 3]),
        (["--start", 2], [2, 3]),
        (["--end", 2, "-n", 1], [2]),
        (["--type", "opened", "-n", 1], [1]),
        (["--actor", "agent"], [2]),
        (["--until", "2001-01-01"], []),
        (["--since", "2001-01-01", "-n", 2], [2, 3]),
    ],
)
def test_log_selects(cli, loan, options, seqs):
    assert [event["seq"] for event in cli.json("log", "loan", *options)] == seqs


def test_log_and_diff_read_well(cli, loan):
    assert 'notes += "hi"; stage = "credit"' in cli("log", "loan")
    assert cli("diff", "loan", 1, 2).splitlines() == ['~ stage: "new" -> "credit"', '+ notes: ["hi"]']
    assert {"path": ["f", "a"], "kind": "removed", "before": 1, "after": None} in cli.json("diff", "loan", 2)


def test_fork_and_delete(cli, loan):
    assert cli.json("fork", "loan", "other", "--at", 2)["from_seq"] == 2
    assert cli.json("show", "other") == cli.json("show", "loan", "--at", 2)
    assert "already exists" in cli.fails("fork", "loan", "other")
    assert "--yes" in cli.fails("delete", "loan")
    assert "no thread 'typo'" in cli.fails("delete", "loan", "typo", "--yes")
    assert [(row["thread_id"], row["events"]) for row in cli.json("threads")] == [("loan", 3), ("other", 1)]
    cli("delete", "loan", "--yes")
    assert cli("threads", "--ids") == "other\n"


def test_append_conditions_and_bad_json(cli, tmp_path):
    (data := tmp_path / "data.json").write_text('{"é": 1}', encoding="utf-16")
    for _ in range(2):
        assert cli.json("append", "t", "a", f"@{data}", "--idempotency-key", "k")["seq"] == 1
    assert "seq 1" in cli.fails("append", "t", "a", "--expect", 0)
    assert "DATA, line 1" in cli.fails("append", "t", "a", "{'a': 1}")
    assert "more than one" in cli.fails("append", "t", "a", "1 2")
    assert "Extend takes a list" in cli.fails("append", "t", "a", "--update", '{"m": {"$extend": 1}}')
    assert [event["data"] for event in cli.json("log", "t")] == [{"é": 1}]


@pytest.mark.parametrize("args", [["log", "x"], ["show", "x"], ["diff", "x", 0], ["fork", "x", "y"], ["export", "x"]])
def test_mistakes_are_named_and_create_nothing(cli, folder_url, args):
    assert "no log at" in cli.fails(*args)
    assert not os.path.exists(folder_url)
    cli("append", "t", "a")
    assert "no log for tenant 'acme'" in cli.fails(*args, "--tenant", "acme")
    assert "no thread 'x'" in cli.fails(*args)
    assert cli.json("threads", "--ids") == ["t"]


def test_commands_on_s3(cli, s3_url):
    assert "no log at" in cli.fails("threads", "--store", s3_url)
    cli("append", "t", "a", "--update", '{"n": 1}', "--store", s3_url)
    assert cli.json("threads", "--store", s3_url)[0]["events"] == 1
    assert "bucket" in cli.fails("threads", "--store", "s3://no-such-bucket/x")


def test_stored_text_never_reaches_the_terminal_raw(cli, folder_url):
    thread = EventLog(folder_url).thread(HOSTILE)
    thread.append(HOSTILE, {HOSTILE: HOSTILE + "\udc9b"}, update={HOSTILE: Extend([HOSTILE])}, actor=HOSTILE)
    for args in (
        ["threads"],
        ["threads", "--ids"],
        ["log", HOSTILE],
        ["show", HOSTILE],
        ["diff", HOSTILE, 0],
        ["export"],
    ):
        for text in (cli(*args), cli(*args, "--json")):
            assert "[bold]x[/nope]" in text
            assert not CONTROLS.search(text)
    assert not CONTROLS.search(cli.fails("show", HOSTILE, "--channel", "absent"))
    assert cli.json("show", HOSTILE) == {HOSTILE: [HOSTILE]}


def test_csv_holds_no_formula():
    cells = ["=1+1", "+1", "-1", "@a", " =1", "\t1", "\r=1", -1, Decimal("-2"), "a\nb", None]
    output.print_csv(["=name"], [[cell] for cell in cells], file := io.StringIO())
    expected = ["'=name", "'=1+1", "'+1", "'-1", "'@a", "' =1", "'\t1", "\\r=1", "-1", "-2", "a\nb", ""]
    assert [row[0] for row in csv.reader(io.StringIO(file.getvalue()))] == expected


def test_a_table_fits_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    output.print_table(["n", "text"], [[123456789012, "x" * 99], [1, "short"]])
    assert capsys.readouterr().out.splitlines()[2:] == [f"123456789012  {'x' * 25}…", "           1  short"]


def test_help_version_and_usage(cli):
    assert re.fullmatch(r"eventlog \d+\.\d+\S*\n", cli("--version"))
    assert all(name in cli("--help") and "Usage" in cli(name, "--help") for name in COMMANDS)
    assert cli.run("log").status == 2
    assert "--help" in cli.fails("log", "t", "--nope")


def test_help_and_append_import_nothing_heavy(cli):
    script = (
        "import sys; from eventlog.cli import main; main(['--help']); main(['append', 't', 'a']);"
        "print([name for name in ('duckdb', 'pyarrow', 'deltalake', 'boto3') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1] == "[]"


def test_follow_prints_new_events_until_interrupted(cli, loan):
    with subprocess.Popen(
        [*EVENTLOG, "log", "loan", "-f", "-n", "1", "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits "ignore".
    ) as process:
        try:
            assert json.loads(process.stdout.readline())["seq"] == 3
            cli("append", "loan", "closed")
            assert json.loads(process.stdout.readline())["type"] == "closed"
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (130, b"error: Interrupted.\n")
        finally:
            process.kill()


def test_a_closed_pipe_is_silent(cli, loan):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*EVENTLOG, "log", "loan"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_closed_stdout_does_not_fail_a_write(cli):
    done = subprocess.run([*EVENTLOG, "append", "t", "a"], stderr=subprocess.PIPE, preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr, len(cli.json("log", "t"))) == (0, b"", 1)
