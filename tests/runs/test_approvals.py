import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from eventlog import ConflictError, workflow
from eventlog.errors import InvalidInputError
from tests.runs.support import World, outcome


def underwriting(bank, params=lambda decision: decision.params):
    @workflow
    def underwrite(run):
        decision = run.approval("payout", {"amount": 900}, expires=timedelta(days=2))
        if decision.approved:
            run.effect("pay", bank.pay, params(decision), approval=decision)
        return decision.approved, decision.actor, decision.reason, decision.edited, decision.expired

    return underwrite


def test_an_edit_is_recorded_and_paid(world, bank):
    flow = underwriting(bank)
    run = world.run(flow)
    (request,) = run.info().approvals
    assert (outcome(run), request.params) == (("waiting", "review"), {"amount": 900})
    assert request.expires - request.requested == timedelta(days=2)
    run.approve("payout", actor="risk-desk", params={"amount": 500}, reason="Thin file")
    world.work(flow)
    assert (run.result(0), bank.paid) == ((True, "risk-desk", "Thin file", True, False), [{"amount": 500}])
    (event,) = world.events("approval.approved")
    assert (event.actor, event.data["params"], event.data["edited"]) == ("risk-desk", {"amount": 500}, True)
    assert world.hints() == []


@pytest.mark.parametrize(
    "params", [lambda d: {"amount": 901}, lambda d: {"amount": 900.0}, lambda d: d.params.update(amount=1) or d.params]
)
@pytest.mark.parametrize("approved", [True, False])
def test_other_parameters_need_a_new_approval(world, bank, params, approved):
    flow = underwriting(bank, params)
    run = world.run(flow)
    run.approve("payout", actor="risk-desk")
    world.work(flow)
    (again,) = run.info().approvals
    assert (run.status, bank.paid, again.id) == ("waiting", [], "pay/payout")
    (run.approve if approved else run.reject)("payout", actor="risk-desk")
    world.work(flow)
    assert outcome(run) == (("completed", None) if approved else ("failed", "policy_block"))
    assert bank.paid == [again.params] * approved


def test_one_approval_pays_once_and_a_rejection_never(world, bank):
    @workflow
    def flow(run):
        decision = run.approval("payout", 900)
        for _ in range(2):
            run.effect("pay", bank.pay, 900, approval=decision)

    rejected, approved = world.run(flow, run_id="a"), world.run(flow, run_id="b")
    rejected.reject("payout", actor="risk-desk")
    approved.approve("payout", actor="risk-desk")
    world.work(flow)
    assert (outcome(rejected), outcome(approved), bank.paid) == (
        ("failed", "policy_block"),
        ("waiting", "review"),
        [900],
    )


def test_an_answer_does_not_carry_over_to_a_changed_request(world):
    amount = [900]
    flow = workflow(lambda run: run.approval("payout", amount[0]).params)
    run = world.run(flow)
    run.approve("payout", actor="risk-desk")
    for amount[0] in (9000, 9001):
        run.pause()
        run.resume()
        world.work(flow)
        assert [request.params for request in run.info().approvals] == amount
    run.approve("payout", actor="risk-desk")
    world.work(flow)
    assert run.result(0) == 9001


def test_of_simultaneous_decisions_one_wins(world, bank):
    flow = underwriting(bank)
    run = world.run(flow)

    def decide(number):
        other = world.new_log().run("r")
        try:
            (other.approve if number % 2 else other.reject)("payout", actor=f"desk-{number}")
        except ConflictError as error:
            return str(error)

    with ThreadPoolExecutor(8) as pool:
        told = list(pool.map(decide, range(8)))
    world.work(flow)
    winner = told.index(None)
    assert sum(f"by desk-{winner}" in message for message in told if message) == 7
    assert (run.result(0)[:2], world.hints()[1:]) == ((bool(winner % 2), f"desk-{winner}"), [])


def test_late_stale_and_mistyped_decisions_are_errors(world, bank):
    flow = underwriting(bank)
    run, cancelled = world.run(flow), world.run(flow, run_id="cancelled")
    cancelled.cancel()
    with pytest.raises(ConflictError, match="finished"):
        cancelled.approve("payout", actor="risk-desk")
    with pytest.raises(InvalidInputError, match="no approval 'pay'"):
        run.approve("pay", actor="risk-desk")
    with pytest.raises(InvalidInputError, match="actor"):
        run.approve("payout", actor="")
    seen = run.info().seq
    run.signal("news")
    for stale in (run.pause, run.cancel, lambda expect: run.approve("payout", actor="risk-desk", expect=expect)):
        with pytest.raises(ConflictError, match="has changed"):
            stale(expect=seen)
    world.now_s += 2 * 86_400 + 1
    with pytest.raises(ConflictError, match="expired"):
        run.approve("payout", actor="risk-desk")
    world.work(flow)
    assert (run.result(0), bank.paid, world.hints()) == ((False, None, None, False, True), [], [])


def test_redaction_hides_content_but_not_what_is_approved():
    world = World(redact=["card", "name", "id", "state", re.compile(r"\d{4}-\d{4}")])
    flow = workflow(lambda run, input: [input, run.step("s", dict, card="x"), run.signal("go")])
    run = world.run(flow, "1234-5678")
    run.signal("go", {"card": 1})
    world.work(flow)
    assert run.result(0) == ["[REDACTED]", {"card": "[REDACTED]"}, {"card": "[REDACTED]"}]
    assert "redacted" in world.run(workflow(lambda run: run.approval("a", {"card": 1})), run_id="b").info().error
