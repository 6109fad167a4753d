import pytest

from eventlog import EventLog, workflow
from tests.ui.support import visiting


@pytest.fixture
def log(folder_url):
    with EventLog(folder_url) as log:
        yield log


@pytest.fixture
def visitor(log):
    with visiting(log) as visitor:
        yield visitor


class Desk:
    """Loans that wait for approval, and what was paid."""

    def __init__(self, log):
        self.log, self.paid, self.bank_is_down = log, [], False

        def pay(params, idempotency_key):
            if self.bank_is_down:
                raise TimeoutError("the bank did not answer")
            self.paid.append(params)
            return "paid"

        @workflow()
        def underwrite(run, loan):
            run.step("credit", lambda: 712)
            decision = run.approval("payout", loan)
            return run.effect("pay", pay, decision.params, approval=decision) if decision.approved else "declined"

        self.workflow = underwrite

    def ask(self, run_id="loan-1", params=None):
        run = self.log.start(self.workflow, run_id, {"amount": 900} if params is None else params)
        self.work()
        return run

    def work(self):
        self.log.work([self.workflow], until_idle=True)


@pytest.fixture
def desk(log):
    return Desk(log)
