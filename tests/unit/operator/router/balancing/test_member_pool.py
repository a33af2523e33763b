from collections import Counter

from slicewise.router.balancing.member_pool import MemberEndpointPool
from slicewise.router.core.endpoint import Address, ModelPod, PoolPodLoad


def member(revision, pods, replicas=1):
    pool = MemberEndpointPool(revision, "modelpool/p")
    pool.replicas = replicas
    pool.update([ModelPod(name, Address(name, 1), pool_load=PoolPodLoad()) for name in pods], now=0)
    return pool


def send(pool, requests):
    """Returns the pods of that many requests that are in flight together."""
    for _ in range(requests):
        endpoint = pool.pick()
        endpoint.in_flight += 1
        endpoint.pod.pool_load.in_flight += 1
    return {each.pod.name for each in pool.endpoints if each.in_flight}


def test_routers_agree_on_each_members_pod_and_a_new_pod_takes_only_its_share():
    def homes(pods):
        return [member(f"m-{number}", pods).pick().pod.name for number in range(900)]

    before = homes("abc")
    assert homes("cba") == before
    assert min(Counter(before).values()) > 250
    moved = [new for old, new in zip(before, homes("abcd"), strict=True) if old != new]
    assert (set(moved), len(moved) < 270) == ({"d"}, True)


def test_a_member_spreads_only_when_it_is_busy_or_has_more_replicas():
    assert [len(send(member("m", "abcd"), requests)) for requests in (4, 6, 40)] == [1, 2, 4]
    assert len(send(member("m", "abcd", replicas=2), 2)) == 2


def test_a_request_that_a_pod_has_failed_goes_to_the_same_next_pod_from_every_router():
    pools = [member("m", pods) for pods in ("abc", "cba")]
    (following,) = {pool.pick([pool.pick()]).pod.name for pool in pools}
    assert following != pools[0].pick().pod.name
