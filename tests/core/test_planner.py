import itertools

from kvd_client import Layout, Namespace
from kvd_client.engine import planner
from kvd_client.engine.planner import Group

SIZES = planner.Sizes((Group(4),), engine_blocks=100, longest_request_blocks=20)


def test_load_stays_within_the_hit_the_room_and_the_prompt():
    for tokens, local, hit, room in itertools.product(range(1, 22), range(6), range(6), range(6)):
        if local * 4 >= tokens or hit * 4 > tokens:
            continue
        claimed = planner.offer(SIZES, tokens, local * 4, hit * 4, 4, room)

        def allowed(count, tokens=tokens, local=local, hit=hit, room=room):
            blocks = {position // 4 for position in range(local * 4, local * 4 + count)}
            return local * 4 + count < tokens and max(blocks) < hit and len(blocks) <= room

        assert claimed == max(filter(allowed, range(4, 22)), default=0)
        (blocks,) = planner.load_ranges(SIZES, local * 4, local * 4 + claimed)
        assert set(blocks) == {local + n // 4 for n in range(claimed)}


def test_window_that_is_pinned_covers_the_window_that_is_loaded():
    namespace, hashes = Namespace.of("model", Layout(1, 1, 1, 1, 4)), [b"%d" % n for n in range(9)]
    for retained, tokens in itertools.product(range(1, 14), range(5, 36)):
        sizes = SIZES._replace(groups=(Group(4, retained=retained),))
        (want,) = planner.wants(sizes, [namespace], hashes, tokens)
        claimed = planner.offer(sizes, tokens, 0, 4 * len(want.hashes), 1, 99)
        (blocks,) = planner.load_ranges(sizes, 0, claimed)
        assert set(blocks) == {position // 4 for position in range(claimed)[-retained:]}
        assert len(want.hashes) - want.window <= blocks.start


def test_hit_with_a_state_is_taken_whole_or_not_at_all():
    sizes = SIZES._replace(groups=(Group(4), Group(4, retained=1, is_state=True)))
    assert [
        planner.offer(sizes, tokens, 0, 12, 4, room) for tokens, room in [(13, 4), (13, 3), (12, 9)]
    ] == [12, 0, 0]


def test_store_needs_the_hash_and_the_kv():
    assert planner.store_range(Group(4), 1, computed_tokens=15, hashes=4) == range(1, 3)
    assert planner.store_range(Group(4), 1, computed_tokens=16, hashes=3) == range(1, 3)
    assert planner.store_range(
        Group(4, hashes_a_block=2), 1, computed_tokens=16, hashes=7
    ) == range(1, 3)
    assert not planner.store_range(Group(4), 4, computed_tokens=8, hashes=4)


def test_holds_leave_room_for_the_longest_request_but_get_half():
    assert planner.hold_limit(SIZES) == 80
    assert planner.hold_limit(SIZES._replace(longest_request_blocks=99)) == 50
