"""The simulation must be able to fail."""

import pytest

from tests.simulation import bugs
from tests.simulation.checker import Line
from tests.simulation.run import report, simulate

# A change to the runtime reshuffles the seeds. The search then takes longer, but still ends.
SEARCH = 1500


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    ("plant", "line", "first"),
    [
        (bugs.cache_outlives_a_deletion_elsewhere, Line.PROMPTS, 203),
        (bugs.cancel_between_two_results_leaves_a_call_unanswered, Line.PROMPTS, 10),
        (bugs.fenced_reply_is_acknowledged, Line.ACKS, 102),
        (bugs.cache_misses_a_retry_elsewhere, Line.ACKS, 110),
        (bugs.tool_starts_while_its_call_is_committed, Line.TOOLS, 7),
        (bugs.retry_runs_the_call_that_was_cut_short, Line.TOOLS, 230),
        (bugs.step_that_was_cut_short_runs_again, Line.TOOLS, 196),
        (bugs.reconciling_ends_before_a_late_commit_lands, Line.ENDS, 22),
        (bugs.notice_is_lost_between_reading_and_clearing, Line.ENDS, 13),
        (bugs.hand_over_counts_as_a_death, Line.ANSWERS, 131),
        (bugs.turn_that_dies_in_the_queue_is_interrupted, Line.ANSWERS, 56),
        (bugs.later_beats_overlook_format_1, Line.FORMAT, 3),
        (bugs.turn_waits_beside_format_1, Line.FORMAT, 3),
        (bugs.cache_misses_a_replacement, Line.EDITS, 9),
        (bugs.note_of_tools_misses_a_second_replacement, Line.EDITS, 9),
        (bugs.turn_gives_way_in_the_middle_of_a_tool, Line.BURSTS, 358),
        (bugs.sender_delivers_a_turn_that_was_adopted, Line.BURSTS, 4),
        (bugs.feed_overlooks_a_turn_that_goes_on_after_its_end, Line.FEEDS, 224),
        (bugs.feed_is_not_told_of_lost_news, Line.FEEDS, 22),
    ],
)
@pytest.mark.slow
def test_a_planted_bug_is_caught_and_its_seed_replays_it(plant, line, first):
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        for seed in range(first, first + SEARCH):
            _, violations = simulate(seed)
            if any(each.line is line for each in violations):
                break
        else:
            pytest.fail(f"None of {SEARCH} seeds caught it.")
        assert f"--seed {seed}\n" in report(seed, violations)
        assert simulate(seed)[1] == violations
    assert not simulate(seed)[1]
