"""Which words match, and what ranks first, in small indexes and in large ones."""

from contextlib import closing

import pytest

from runtime.recall.words import MAX_SCORED, WordIndex


def ranked(texts, query, wanted=20):
    with closing(WordIndex(texts.__getitem__)) as index:
        index.add(enumerate(texts))
        scores = index.scores(query, wanted)
    return [texts[rowid] for rowid in sorted(scores, key=scores.get, reverse=True)]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Łódź", "lodz"),
        ("Straße", "STRASSE"),
        ("Tromsø", "tromso"),
        ("Đà Nẵng", "da nang"),
        ("ışık", "IŞIK"),
        ("İzmir", "izmir"),
        ("impo\u0302t", "impôt"),
        ("κόσμος", "ΚΟΣΜΟΣ"),
        ("ёлка", "ЕЛКА"),
        ("كِتَاب", "كتـاب"),
        ("שָׁלוֹם", "שלום"),
        ("hy\u00adphen", "hyphen"),
        ("ｶﾞｽ", "ガス"),
        ("किताब।", "किताब"),
    ],
)
def test_case_and_accents_are_ignored_both_ways(one, other):
    assert ranked([one, "hay"], other) == [one]
    assert ranked([other, "hay"], one) == [other]


@pytest.mark.parametrize(
    ("text", "query"),
    [("किताब", "कातिब"), ("काम", "कम"), ("दिन", "दान"), ("கால்", "கல்"), ("が", "か"), ("мир", "mir")],
)
def test_vowel_signs_are_letters_and_scripts_stay_apart(text, query):
    assert ranked([text], text) == [text]
    assert ranked([text], query) == []


@pytest.mark.parametrize("hay", [0, 3 * MAX_SCORED])
@pytest.mark.parametrize(
    ("query", "best", "rivals"),
    [
        ("12.50", "The bill for the two of them came to 12.50", ["12 boxes, 50 each", "12, 50"]),
        ("Was it 12.50?", "The bill came to 12.50 then", ["12 boxes, 50 each"]),
        ("new york", "Last spring we all went to New York by train", ["York is new"]),
        ("to be or not", "He asked whether to be or not to be", ["not", "not not"]),
        ("東京都", "私は長い間ずっと東京都に住んでいます", ["京都 東京"]),
    ],
)
def test_the_exact_phrase_ranks_first(query, best, rivals, hay):
    assert ranked([best, *rivals, *["hay"] * hay], query)[0] == best


def test_among_many_matches_few_are_scored_and_the_best_old_ones_are_among_them():
    texts = ["car zebra", "bus zebra", "car is red", *["red hat", "old car"] * (3 * MAX_SCORED)]
    texts += ["dry hay"] * (3 * MAX_SCORED)
    assert ranked(texts, "zebra car")[:2] == ["car zebra", "bus zebra"]
    assert ranked(texts, "red car")[0] == "car is red"
    for query in ("zebra car", "red car", "hat", "old red car hat"):
        assert 20 <= len(ranked(texts, query)) <= 3 * MAX_SCORED


def test_a_search_gets_as_many_matches_as_it_wants():
    texts = ["red hat", "old car"] * (2 * MAX_SCORED)
    assert len(ranked(texts, "red car", 3 * MAX_SCORED)) >= 3 * MAX_SCORED
    assert len(ranked(texts, "red car", 10**30)) == len(texts)
