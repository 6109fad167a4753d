import pytest

from eventlog import EventLog, Extend


@pytest.mark.parametrize("how", ["checkpoint", "extend", "data"])
@pytest.mark.parametrize("with_ids", [False, True])
def test_a_reply_that_is_also_kept_apart_follows_its_question(folder_url, how, with_ids):
    log = EventLog(folder_url)
    thread, said = log.thread("chat"), []
    for turn in range(3):
        new = [{"role": role, "content": f"{role} {turn}"} for role in ("user", "assistant")]
        new = [message | {"id": message["content"]} for message in new] if with_ids else new
        said += new
        if how == "checkpoint":
            thread.checkpoint({"latest": {"replies": new[1:]}, "messages": said})
        elif how == "extend":
            thread.append("turn", update={"replies": Extend(new[1:]), "messages": Extend(new)})
        else:
            thread.append("turn", {"reply": new[1], "messages": said})
    for _ in range(2):
        rows = log.sql("select content from messages order by seq, position").fetchall()
        assert rows == [(message["content"],) for message in said]
        log.compact()
