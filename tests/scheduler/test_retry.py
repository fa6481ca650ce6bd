from runtime import ModelError
from runtime.scheduler.retry import Retries

BUSY = ModelError("busy", kind="rate_limit", retry_after=5)
DOWN = ModelError("down", kind="unavailable", retry_after=5)


def delays(error, **options):
    retries = Retries(2)
    return list(iter(lambda: retries.next_delay(error, **options), None))


def test_a_429_is_waited_out_in_the_queue_and_any_other_error_before_it():
    assert delays(BUSY) == [0, 0]
    assert delays(DOWN) == [5, 5]


def test_twenty_429s_use_up_no_retry_while_other_calls_succeed():
    assert len(delays(BUSY, others_succeeded=True)) == 22
    assert len(delays(DOWN, others_succeeded=True)) == 2
