"""Bugs to plant, at least two for each line of the checker. Each needs unlucky timing."""

from dataclasses import replace

import trio

from runtime.memory import cleaning
from runtime.sessions import cache
from runtime.sessions.feeds.session import SessionFeed
from runtime.sessions.journal import TurnJournal
from runtime.sessions.recipients import Sender
from runtime.sessions.reconciler import Reconciler
from runtime.sessions.rounds import ToolRounds
from runtime.sessions.run import TurnRun
from runtime.sessions.services import Peers
from runtime.sessions.steps import TurnSteps
from runtime.sessions.store import Tail
from runtime.sessions.watcher import Watch
from runtime.storage.in_memory import MemoryStorage
from runtime.storage.resume_writes import Suspend
from runtime.storage.writes import AddStep, Release
from runtime.values.messages import NO_USAGE, Reply, TurnStatus
from runtime.values.model import Completion
from runtime.values.progress import CallState, progress_of
from runtime.values.records import now
from runtime.values.replaced import Replaced


def _skip_verifying(patch):
    """The check for lost commits would otherwise mend nearly every stale cache."""

    async def unverified(storage, known, last, reach):
        return known, False

    patch.setattr(cache, "verify_tail", unverified)


def cache_outlives_a_deletion_elsewhere(patch):
    valid_for = Tail.valid_for

    def trusting(tail, session):
        return valid_for(tail._replace(session_id=session.id), session)

    patch.setattr(Tail, "valid_for", trusting)
    _skip_verifying(patch)


def cancel_between_two_results_leaves_a_call_unanswered(patch):
    well_formed = cleaning.well_formed

    def careless(messages):
        kept = well_formed(messages)
        if any(each.tool_call_id for each in messages):
            return [each for each in kept if each.text != cleaning.UNKNOWN_OUTCOME]
        return kept

    patch.setattr(cleaning, "well_formed", careless)


def fenced_reply_is_acknowledged(patch):
    end = TurnRun._end

    async def hopeful(run, result):
        status, outcome = await end(run, result)
        if status is TurnStatus.INTERRUPTED and isinstance(result, Completion):
            reply = Reply(result.message.text, "stop", result.usage, run.record.number)
            return TurnStatus.COMPLETED, reply
        return status, outcome

    patch.setattr(TurnRun, "_end", hopeful)


def cache_misses_a_retry_elsewhere(patch):
    valid_for = Tail.valid_for

    def trusting(tail, session):
        return valid_for(tail._replace(revision=session.revision), session)

    patch.setattr(Tail, "valid_for", trusting)
    _skip_verifying(patch)


def tool_starts_while_its_call_is_committed(patch):
    add = TurnJournal.add

    async def hasty(journal, message, note=None, blobs=None):
        if not (message and message.tool_calls):
            return await add(journal, message, note, blobs)
        step = AddStep(journal.key, journal._claim, journal.size, message, NO_USAGE, now())
        journal._services.submit(step)
        journal.size = journal._place = journal.size + 1
        journal.transcript.append(message)
        return journal.log.add_calls(message.tool_calls)

    patch.setattr(TurnJournal, "add", hasty)


def retry_runs_the_call_that_was_cut_short(patch):
    def forgetful(turn):
        progress = progress_of(turn)
        calls = [call._replace(state=CallState.NOT_STARTED) for call in progress.open_calls]
        return progress._replace(open_calls=calls)

    patch.setattr("runtime.sessions.context.progress_of", forgetful)


def reconciling_ends_before_a_late_commit_lands(patch):
    patch.setattr(Reconciler, "repeat_if_due", lambda reconciler: None)


def notice_is_lost_between_reading_and_clearing(patch):
    async def in_two_steps(storage, process):
        notices = set(storage._notices.get(process, ()))
        await trio.sleep(0.1)
        storage._notices.pop(process, None)
        return notices

    patch.setattr(MemoryStorage, "take_notices", in_two_steps)


def hand_over_counts_as_a_death(patch):
    apply = Suspend.apply
    patch.setattr(
        Suspend, "apply", lambda write, ledger: apply(replace(write, uncount=False), ledger)
    )


def turn_that_dies_in_the_queue_is_interrupted(patch):
    apply = Release.apply

    def forgetful(write, ledger):
        if (turn := ledger.claimed(write.claim)) and turn.status is TurnStatus.QUEUED:
            ledger.put(turn._replace(resume=None))
        return apply(write, ledger)

    patch.setattr(Release, "apply", forgetful)


def later_beats_overlook_format_1(patch):
    update = Peers.update

    def hasty(peers, beat):
        update(peers, beat._replace(oldest_version=2) if hasattr(peers, "has_beaten") else beat)
        peers.has_beaten = True

    patch.setattr(Peers, "update", hasty)


def turn_waits_beside_format_1(patch):
    wait_for = ToolRounds.wait_for

    async def heedless(turn, requests):
        turn._records_starts = True
        await wait_for(turn, requests)

    patch.setattr(ToolRounds, "wait_for", heedless)


def cache_misses_a_replacement(patch):
    valid_for = Tail.valid_for

    def trusting(tail, session):
        return valid_for(tail._replace(replaced=session.replaced), session)

    patch.setattr(Tail, "valid_for", trusting)


def note_of_tools_misses_a_second_replacement(patch):
    since = Replaced.since

    def only_once(replaced, earlier):
        return iter(()) if earlier else since(replaced, earlier)

    patch.setattr(Replaced, "since", only_once)


def turn_gives_way_in_the_middle_of_a_tool(patch):
    patch.setattr(TurnRun, "_give_way", lambda run: run.stop(TurnStatus.MERGED))


def sender_delivers_a_turn_that_was_adopted(patch):
    patch.setattr(Sender, "delivers", lambda sender, turn: sender.attempt is not None)


def feed_overlooks_a_turn_that_goes_on_after_its_end(patch):
    may_have_gone_on = SessionFeed._may_have_gone_on

    def only_on_resuming(feed, session):
        return feed._revision is None and may_have_gone_on(feed, session)

    patch.setattr(SessionFeed, "_may_have_gone_on", only_on_resuming)


def feed_is_not_told_of_lost_news(patch):
    patch.setattr(Watch, "lose", lambda watch: None)


def step_that_was_cut_short_runs_again(patch):
    run = TurnSteps.run
    patch.setattr(TurnSteps, "run", lambda steps, name, work, _: run(steps, name, work, True))
