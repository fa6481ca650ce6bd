from runtime.scheduler.rates import AdaptivePace


def seconds_for_200_calls_after_three_429s(retry_after):
    backoff, now = AdaptivePace(), 0.0
    for call in range(203):
        now = max(now, backoff.ready_at) + 0.001
        backoff.charge(now)
        if call < 3:
            backoff.throttled(retry_after, now, now)
            began = now
        else:
            backoff.succeeded(now, now)
    return now - began


def test_a_429_that_asks_for_no_pause_is_soon_forgotten():
    assert seconds_for_200_calls_after_three_429s(0) < 8
    assert seconds_for_200_calls_after_three_429s(1) > 20
