from hypothesis import given
from hypothesis import strategies as st

from runtime.values.replaced import Replaced


def numbers(stretches):
    return [number for first, last in stretches for number in range(first, last + 1)]


@given(st.lists(st.none() | st.integers(0, 5), max_size=14), st.integers(0, 15), st.integers(0, 15))
def test_the_spans_agree_with_a_plain_list_of_live_turns(steps, count, last):
    live, replaced, earlier, was_live = [], Replaced(), Replaced(), set()
    for number, back in enumerate(steps, 1):
        if back is not None and back < len(live):
            replaced = replaced.add(live[-back - 1], number)
            del live[-back - 1 :]
        live.append(number)
        if number == count:
            earlier, was_live = replaced, set(live)
    last = min(last, len(steps))
    upto = [number for number in live if number <= last]
    for number in range(1, len(steps) + 1):
        follower = min(each for each in live if each >= number)
        assert replaced.by(number) == (None if follower == number else follower)
        assert bool(replaced.through(last).by(number)) == (number <= last and number not in live)
    assert numbers(replaced.live(max(count, 1), last)) == [n for n in upto if n >= count]
    newest = numbers(replaced.live(replaced.start_of_last(count, last), last))
    assert newest == upto[max(len(upto) - count, 0) :]
    gone = [n for n in range(1, len(steps) + 1) if n not in live]
    assert numbers(replaced.since(earlier)) == [
        n for n in gone if n in was_live or n > max(was_live, default=0)
    ]
