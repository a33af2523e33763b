from slicewise.policy.observed import Unknown, Workload
from tests.support.manifests import variant
from tests.support.world import World


def promoted():
    world = World(rollout={"strategy": "Immediate"})
    old = world.stable.name
    world.push("b")
    world.see(routed=frozenset())
    world.start_pods()
    return world, old


def test_a_revision_is_deleted_only_once_no_router_uses_it():
    world, old = promoted()
    assert old in world.observed.workloads
    world.see(routed=frozenset([old]))
    world.see(routed=Unknown("a router did not answer"))
    assert old in world.observed.workloads
    world.see(routed=frozenset([world.stable.name]))
    assert old not in world.observed.workloads
    world.tick()
    assert world.condition("Reconciling") == ("False", "Serving")


def test_a_silent_router_does_not_pin_a_revision_for_ever():
    world, old = promoted()
    world.see(routed=Unknown("a router did not answer"))
    world.tick(181)
    assert old not in world.observed.workloads


def shares(world):
    return [(revision.variant, revision.percent, revision.replicas) for revision in world.status.revisions]


def test_a_variant_gets_its_users_once_it_has_pods():
    world = World(replicas=4)
    world.edit(experiment={"variants": [variant("small", 25)]})
    assert shares(world) == [(None, 100, 4), ("small", 0, 1)]
    assert world.condition("Ready") == ("False", "Starting")
    world.start_pods()
    assert shares(world) == [(None, 75, 3), ("small", 25, 1)]


def test_changing_a_variants_weight_keeps_its_revision():
    world = World(experiment={"variants": [variant("small", 25)]})
    names = [revision.name for revision in world.status.revisions]
    world.edit(experiment={"variants": [variant("small", 60)]})
    assert [revision.name for revision in world.status.revisions] == names
    assert shares(world) == [(None, 40, 1), ("small", 60, 1)]


def test_a_changed_variant_keeps_its_old_pods_until_the_new_are_ready():
    world = World(experiment={"variants": [variant("small", 25)]})
    world.edit(experiment={"variants": [variant("small", 25) | {"model": {"uri": "hf://org/smaller"}}]})
    assert shares(world) == [(None, 75, 1), ("small", 25, 1), ("small", 0, 1)]
    world.start_pods()
    assert shares(world) == [(None, 75, 1), ("small", 25, 1)]
    assert world.status.revisions[1].template["model"]["uri"] == "hf://org/smaller"


def test_a_canary_takes_its_share_of_what_the_variants_leave():
    world = World(experiment={"variants": [variant("small", 50)]})
    world.push("b")
    world.start_pods()
    assert [revision.percent for revision in world.status.revisions] == [45, 5, 50]


def test_small_variants_do_not_starve_stable():
    world = World(replicas=4, experiment={"variants": [variant(name, 5) for name in "abc"]})
    assert [revision.replicas for revision in world.status.revisions] == [4, 1, 1, 1]


def test_a_shared_setting_reaches_variants_only_after_its_canary():
    world = World(experiment={"variants": [variant("small", 50)]})
    world.edit(server={"image": "new:1"})
    world.start_pods()
    assert [revision.image for revision in world.status.revisions] == ["server:1", "new:1", "server:1"]
    world.edit(rollout={"strategy": "Immediate"})
    world.tick()
    world.start_pods()
    assert [revision.image for revision in world.status.revisions] == ["new:1", "new:1"]


def test_with_all_users_in_variants_a_change_needs_no_canary():
    world = World(experiment={"variants": [variant("a", 50), variant("b", 50)]})
    world.push("b")
    world.start_pods()
    assert world.status.rollout.phase == "Promoted"


def test_pods_with_different_weights_are_reported_once_and_for_as_long_as_it_lasts():
    world = World(replicas=2)
    for loaded in (("hf:1", "hf:2"), (None, None), ("hf:2", "hf:1")):
        world.see(workloads={world.stable.name: Workload(2, 2, weights=loaded)})
        assert world.condition("MixedWeights") == ("True", "SourceChanged")
    world.see(workloads={world.stable.name: Workload(2, 2, weights=("hf:2", "hf:2"))})
    assert (world.stable.weights, world.reasons.count("MixedWeights")) == (["hf:2"], 1)
    assert "MixedWeights" not in [condition.type for condition in world.status.conditions]
