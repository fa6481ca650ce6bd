from tests.released import surface


def test_nothing_public_goes_missing():
    assert sorted(surface.recorded() - surface.current()) == []


def test_nothing_becomes_public_unnoticed():
    """If it is meant, run `python -m tests.released.surface`. It is then supported for good."""
    assert sorted(surface.current() - surface.recorded()) == []
