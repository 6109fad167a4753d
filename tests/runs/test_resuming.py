from datetime import timedelta

import pytest

from eventlog import ConflictError, workflow
from eventlog.errors import InvalidInputError
from tests.runs.support import Crash, outcome


def loan(bank, scores=None, **options):
    @workflow(name="loan", **options)
    def flow(run, amount):
        score = run.step("credit", (scores or [700]).pop)
        run.effect("fee", bank.pay, "fee", compensate=bank.refund)
        run.signal("go")
        run.effect("pay", bank.pay, amount, compensate=bank.refund)
        return score

    return flow


@pytest.mark.parametrize("deploy", [{"version": "2", "tools": {"search": {"q": "str"}}}, {"tools": {"search": {}}}])
def test_a_worker_takes_only_what_it_has(world, bank, deploy):
    old, new = loan(bank, tools={"search": {"q": "str"}}), loan(bank, **deploy)
    run = world.run(old, 900)
    run.signal("go")
    assert (world.work(new), world.work(new), run.status, run.info().stuck) == (0, 0, "queued", "stranded")
    assert len(world.events("run.stranded")) == 1
    world.work(new, old)
    assert (run.result(0), run.info().stuck) == (700, None)


def test_a_run_that_no_worker_knows_shows_as_stranded(world, bank):
    run = world.log.start(loan(bank), "r")
    assert run.info().stuck is None
    world.settle(workflow(lambda run: None))
    assert run.info().stuck == "stranded"


def test_a_migration_edits_what_was_saved(world, bank):
    run = world.run(loan(bank), 900)
    run.signal("go")

    @workflow(name="loan", version="2")
    def new(run, loan):
        return run.step("bureau", lambda: 1 / 0), run.effect("charge", bank.pay, "fee")["id"], loan

    @new.migration("1")
    def broken(saved):
        raise KeyError("oops")

    world.work(new)
    assert (outcome(run), run.info().version) == (("needs_attention", "workflow_changed"), "1")

    @new.migration("1")
    def upgrade(saved):
        saved.input = {"amount": saved.input}
        saved.rename("credit", "bureau")
        saved.rename("fee", "charge")
        saved.results["bureau"] += 1

    run.retry()
    world.work(new)
    assert (run.result(0), run.info().version, bank.paid) == ((701, "p1", {"amount": 900}), "2", ["fee"])


def test_a_stale_run_goes_on_only_after_revalidation(world, bank):
    verdicts, seen = [True, False], []

    def revalidate(saved):
        seen.append(saved.idle.days)
        del saved.results["credit"]
        return verdicts.pop()

    flow = loan(bank, [650, 600, 700], stale_after=timedelta(days=30), revalidate=revalidate)
    run, fresh = world.run(flow, 900), world.run(flow, 1, "fresh")
    fresh.signal("go")
    world.work(flow)
    world.now_s += 31 * 86_400
    run.signal("go")
    world.work(flow)
    assert (outcome(run), 900 in bank.paid) == (("needs_attention", "policy_block"), False)
    run.resume()
    world.work(flow)
    assert (run.result(0), seen) == (650, [31, 31])


def test_without_a_hook_an_expired_run_waits_for_a_person(world, bank):
    flow = loan(bank, stale_after=60)
    run = world.run(flow, 900)
    world.now_s += 61
    run.signal("go")
    world.work(flow)
    assert outcome(run) == ("needs_attention", "expired")
    run.resume(actor="operations")
    world.work(flow)
    assert run.status == "completed"


def test_a_fork_inherits_earlier_effects_and_makes_later_ones_anew(world, bank):
    flow = loan(bank)
    run = world.run(flow, 900)
    run.signal("go")
    world.work(flow)
    fork = run.fork("b", "pay", input=500, results={"credit": 1}, update={"note": "what if"})
    cancelled = run.fork("c", "go")
    world.work(flow)
    cancelled.cancel()
    world.work(flow)
    assert (fork.result(0), run.result(0), bank.paid, bank.refunds) == (1, 700, ["fee", 900, 500], [])
    assert len({payment["key"] for payment in bank.payments}) == 3
    assert (fork.info().forked_from, world.log.thread("b").state()) == ("r", {"note": "what if"})
    for bad, error in [({"at": "nope"}, InvalidInputError), ({"results": {"nope": 1}}, InvalidInputError)]:
        with pytest.raises(error, match="nope"):
            run.fork("d", **bad)
    with pytest.raises(ConflictError, match="exists"):
        run.fork("b")


def test_a_fork_cannot_spend_an_approval_again_or_build_on_a_doubt(world, bank):
    flow = workflow(lambda run: run.effect("pay", bank.pay, 900, approval=run.approval("payout", 900)))
    run = world.run(flow)
    run.approve("payout", actor="risk-desk")
    bank.after.append(Crash())
    world.crash(flow)
    with pytest.raises(ConflictError, match="under way"):
        run.fork("b")
    fork = run.fork("b", "pay")
    world.work(flow)
    assert (outcome(fork), bank.paid) == (("waiting", "review"), [900])
