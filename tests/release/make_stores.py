"""How the stores of a format were written: `python -m tests.release.make_stores FOLDER`.

It refuses a folder that exists. Stores that a release wrote are never written again.
"""

import os
import shutil
import sys
from pathlib import Path

from eventlog import EventLog, Extend, Merge, Remove
from tests.release.stored import CONFIG, KEYS, LONG_TEXT, VALUES, Payments, build_graph, message


def write_threads(log):
    thread = log.thread("Loan/1")
    thread.append("opened", VALUES, actor="desk", metadata={"m": 1}, idempotency_key="open", update={"values": VALUES})
    thread.append("scanned", update={"scan": thread.put_artifact(b"scan" * 100, name="scan.pdf"), "text": LONG_TEXT})
    for n in range(20):
        thread.append("message", update={"messages": Extend([message(n)]), "files": Merge({f"file-{n}" * 3: n})})
    thread.checkpoint(thread.state() | {"messages": [message(n) for n in range(1, 21)]})
    thread.append("tidied", update={"files": Merge({"file-0" * 3: Remove()}), "text": Remove()})
    thread.fork("fork", at=3)
    for n in range(33):  # Enough for a pack and a snapshot.
        log.thread("busy").append("tick", update={"n": n, "noise": f"{n} " * 400})
    log.thread("reused").append("gone")
    log.thread("reused").delete()
    log.thread("reused").append("again")
    log.thread("long" * 100).append("hashed")
    log.close()


def main(folder):
    os.makedirs(folder)
    write_threads(EventLog(folder / "plain"))

    write_threads(log := EventLog(folder / "encrypted", key=KEYS[0]))
    log.compact()
    log.rotate_key(KEYS[1])
    log.thread("busy").append("rotated")

    write_threads(log := EventLog(folder / "compacted"))
    log.thread("erased").append("secret")
    log.thread("Loan/1").hold("audit", actor="legal")
    log.thread("fork").add_subject("customer-7")
    log.compact()
    log.erase("erased", actor="privacy-desk", reason="request")
    log.set_retention(history_checkpoints=5)
    log.compact()
    log.compact()

    graph = build_graph(EventLog(folder / "langgraph"))
    graph.invoke({"messages": [("user", "Pay 900?")], "notes": ["opened"]}, CONFIG, durability="sync")

    log, payout = EventLog(folder / "runs"), Payments().workflow
    log.start(payout, "waiting", 900)
    log.work([payout], until_idle=True)
    log.start(payout, "queued", 900)

    for store in list(folder.iterdir()):
        shutil.make_archive(store, "gztar", folder, store.name)
        shutil.rmtree(store)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
