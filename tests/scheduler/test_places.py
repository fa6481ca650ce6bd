import random

import pytest

from runtime.scheduler.places import Places

pytestmark = pytest.mark.anyio


def held(places):
    return [place for place in places if place.granted.is_set()]


async def test_each_tenant_that_never_gives_back_leaves_half_of_what_was_free():
    places = Places(16, 8)
    taken = [len(held([places.request(tenant, "u") for _ in range(50)])) for tenant in "abcdef"]
    assert taken == [8, 4, 2, 1, 1, 0]


async def test_a_free_place_goes_to_the_tenant_with_the_fewest_and_to_its_users_in_turn():
    places = Places(2, 1)
    first, _ = places.request("a", "u"), places.request("b", "u")
    more_of_b = places.request("b", "u")
    queued = [places.request("c", user) for user in "xxxy"]
    order = []
    for _ in queued:
        places.release(first)
        (first,) = (each for each in held(queued) if each not in order)
        order.append(first)
    assert [each.user for each in order] == list("xyxx")
    assert not more_of_b.granted.is_set()


async def test_the_bounds_hold_and_nothing_is_kept_whatever_the_order():
    chance, places, open_ = random.Random(1), Places(6, 3), []
    for _ in range(2000):
        if open_ and chance.random() < 0.48:
            places.release(open_.pop(chance.randrange(len(open_))))
        else:
            open_.append(places.request(chance.choice("abcd"), chance.choice("xy")))
        tenants = [each.tenant for each in held(open_)]
        assert len(tenants) <= 6
        for each in open_:
            assert tenants.count(each.tenant) <= 3
            assert each.granted.is_set() or tenants.count(each.tenant) >= min(3, 6 - len(tenants))
    for each in open_:
        places.release(each)
    assert (places._free, places._tenants) == (6, {})
