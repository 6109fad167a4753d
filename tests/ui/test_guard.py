"""Who gets in, and what stored text can do."""

import signal
import socket
import subprocess
import sys

import httpx
import pytest

from eventlog import EventLog, Extend
from eventlog.cli import main
from tests.ui.support import Visitor, visiting

HOSTILE = "</textarea></title></pre>\"'><script>alert(1)</script><img src=x onerror=alert(1)>{{7*7}}"


def test_nothing_is_served_without_the_token(visitor):
    inside = visitor.origin + visitor.root
    token = httpx.URL(visitor.address).params["token"]
    for url in (
        f"{inside}/",
        f"{inside}/static/frame.css",
        f"{inside}/sql?token=é",
        f"{visitor.origin}/?token={token}",
    ):
        refused = httpx.get(url, trust_env=False)
        assert (refused.status_code, "eventlog ui" in refused.text) == (403, True), url
        assert "set-cookie" not in refused.headers
    assert httpx.get(f"{inside}/", headers={"Cookie": "eventlog=wrong"}, trust_env=False).status_code == 403


def test_the_token_is_not_passed_on(visitor):
    response = visitor.client.get(visitor.address)
    token, cookie = httpx.URL(visitor.address).params["token"], response.headers["set-cookie"]
    assert response.status_code == 200
    assert token not in response.text + cookie
    assert f"Path={visitor.root}; HttpOnly; SameSite=Strict" in cookie
    assert response.headers["referrer-policy"] == "strict-origin"


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "console.invalid"},
        {"Origin": "http://other.invalid"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_form_from_elsewhere_is_refused(visitor, desk, headers):
    run = desk.ask()
    form = visitor.open("/thread", id=run.id).form("approve")
    data = form["fields"] | {"action": "approve", "actor": "risk-desk"}
    assert visitor.client.post(form["action"], data=data, headers=headers).status_code == 403
    assert run.status == "waiting"
    assert visitor.client.post(form["action"], data=data).status_code == 200
    assert run.status == "queued"


def test_every_form_needs_its_token(visitor, desk):
    run = desk.ask()
    assert visitor.act(visitor.open("/thread", id=run.id), "approve", form_token="").status == 403
    assert visitor.submit(visitor.open("/fork", id=run.id, at=1).form("new_id"), form_token="é").status == 403
    assert visitor.submit(visitor.open("/sql").form("query"), form_token="other").status == 403
    assert (run.status, desk.log.threads()) == ("waiting", [run.id])


def test_read_only_offers_no_action_and_takes_none(folder_url, desk, visitor):
    run = desk.ask()
    forms = [visitor.open("/thread", id=run.id).form("approve"), visitor.open("/fork", id=run.id, at=1).form("new_id")]
    with visiting(EventLog(folder_url, read_only=True)) as reader:
        for page in (reader.open("/inbox"), reader.open("/thread", id=run.id)):
            assert '"amount": 900' in page.text
            assert not [attrs for tag, attrs in page.tags if attrs.get("method") == "post"]
        token = reader.open("/sql").form("query")["fields"]["form_token"]
        for form in forms:
            form["action"] = form["action"].replace(visitor.root, reader.root)
            refused = reader.submit(form, form_token=token, action="approve", actor="risk-desk")
            assert (refused.status, "read-only" in refused.text) == (403, True)
    assert (run.status, desk.log.threads()) == ("waiting", [run.id])


def test_stored_text_stays_text_on_every_page(log, desk, visitor):
    call = {"id": "1", "function": {"name": HOSTILE, "arguments": HOSTILE}}
    messages = [{"role": HOSTILE, "content": HOSTILE, "name": HOSTILE, "tool_calls": [call]}]
    update = {"messages": Extend(messages), HOSTILE: {HOSTILE: HOSTILE * 9}}
    log.thread(HOSTILE).append(HOSTILE, {HOSTILE: HOSTILE}, update=update, actor=HOSTILE, metadata={"k": HOSTILE})
    run = desk.ask(HOSTILE + "2", {HOSTILE: HOSTILE})
    pages = [visitor.open("/thread", id=HOSTILE, tab=tab) for tab in ("event", "state", "conversation", "related")]
    pages += [visitor.open(path) for path in ("/", "/inbox", "/sql?view=events")] + [visitor.storage()]
    pages += [visitor.open("/", search=HOSTILE, status=HOSTILE), visitor.open("/thread", id=HOSTILE + "?")]
    pages += [visitor.open("/fork", id=HOSTILE, at=1), visitor.open("/value", id=HOSTILE, at=1, source="state")]
    pages += [visitor.act(visitor.open("/thread", id=run.id), "approve", params=HOSTILE, reason=HOSTILE)]
    for page in pages:
        assert "&lt;script&gt;" in page.html, page.response.url
        assert "default-src 'none'; script-src 'self';" in page.response.headers["content-security-policy"]
        assert [tag for tag, attrs in page.tags if tag == "script" or "onerror" in attrs] == ["script"]
        addresses = [attrs[name] for _, attrs in page.tags for name in ("href", "src", "action") if name in attrs]
        assert all(address.startswith((visitor.root, "#")) for address in addresses)


@pytest.mark.parametrize(
    ("path", "status", "says"),
    [
        ("/nowhere", 404, "Not found"),
        ("/thread?id=missing", 404, "There is no thread 'missing'"),
        ("/thread?id=a&at=9", 404, "There is no event 9"),
        ("/thread?id=a&at=x", 400, "at:"),
        ("/thread", 400, "id:"),
        ("/?page=0", 400, "page:"),
        ("/value?id=a&at=1&source=state&path=[[]]", 404, "no value at that path"),
        ("/value?id=a&at=1&source=__class__", 400, "source:"),
        ("/static/%2e%2e/guard.py", 404, "Not found"),
        ("/sql?view=events;", 404, "no audit or view"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_why(log, visitor, path, status, says):
    log.thread("a").append("note")
    page = visitor.open(path)
    assert (page.status, says in page.text) == (status, True), page.text


def test_the_command_prints_its_address_and_logs_no_token(folder_url, desk):
    desk.ask()
    command = [sys.executable, "-m", "eventlog", "ui", "--store", folder_url, "--port", "0", "--read-only"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            assert "read-only" in Visitor(address).open("/thread", id="loan-1").text
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, out) == (0, "")
    assert httpx.URL(address).params["token"] not in err


def test_a_port_in_use_is_a_clear_error(folder_url, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["ui", "--store", folder_url, "--port", str(taken.getsockname()[1])]) == 1
    assert "Give another --port" in capsys.readouterr().err


def test_a_missing_extra_says_how_to_install_it(folder_url, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "eventlog.ui.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["ui", "--store", folder_url]) == 1
    assert 'pip install ".[ui]"' in capsys.readouterr().err
