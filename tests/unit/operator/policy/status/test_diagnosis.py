from datetime import timedelta

import pytest

from slicewise.api.template import Gpu, Template
from slicewise.policy.gpu.devices import problems, provider
from slicewise.policy.gpu.devices.discovery import available_devices
from slicewise.policy.gpu.devices.selection import GpuRequest
from slicewise.policy.observed import Severity, StartupStage, WorkloadState
from slicewise.policy.status.diagnosis import examine, is_stuck
from slicewise_common.server_state import FailureReport
from tests.support.operator.scenario import START, Scenario


def problem(minutes=0, **status):
    pod = {"metadata": {"uid": "u", "creationTimestamp": START.isoformat()}, "status": status}
    return examine({}, [pod], {}, START + timedelta(minutes=minutes)).problem


def crashed(restarts, state, reason="Error"):
    ended = {"exitCode": 1, "reason": reason, "message": "Traceback\n  ...\nthe model was not found\n"}
    return problem(containerStatuses=[{"restartCount": restarts, "state": state, "lastState": {"terminated": ended}}])


def test_a_crash_is_told_in_the_servers_last_words_whether_or_not_it_is_running_again():
    backing_off = crashed(1, {"waiting": {"reason": "CrashLoopBackOff"}})
    assert backing_off.message == "the server exited with code 1: the model was not found"
    assert crashed(1, {"running": {}}) == backing_off


def test_only_repeated_crashes_condemn_a_revision():
    assert [crashed(restarts, {}).severity for restarts in (1, 2)] == [Severity.PASSING, Severity.FATAL]


TOO_LARGE = "the model does not fit in the GPU's memory; its weights take 9000 MiB"


@pytest.mark.parametrize(
    ("report", "weights_mib"),
    [(FailureReport(9000).to_log_line(), 9000), ("", None), (FailureReport(-1).to_log_line(), None)],
)
def test_the_last_line_is_the_cause_with_or_without_a_failure_report(report, weights_mib):
    ended = {"exitCode": 1, "message": f"loading\n{report}\n{TOO_LARGE}\n"}
    status = {"containerStatuses": [{"restartCount": 1, "lastState": {"terminated": ended}}]}
    pod = {"metadata": {"uid": "u", "creationTimestamp": START.isoformat()}, "status": status}
    found = examine({}, [pod], {}, START)
    assert found.problem.message == f"the server exited with code 1: {TOO_LARGE}"
    assert found.weights_mib_at_oom == weights_mib


def test_running_out_of_memory_is_named():
    assert crashed(1, {}, reason="OOMKilled").reason == "OutOfMemory"


def test_a_full_cluster_is_waited_for_before_it_stalls():
    message = "0/3 nodes are available: 3 Insufficient nvidia.com/gpu. preemption: nothing to preempt."
    conditions = [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}]
    early = problem(conditions=conditions)
    late = problem(minutes=6, conditions=conditions)
    assert (early.reason, early.severity, late.severity) == ("WaitingForGPU", Severity.PASSING, Severity.LASTING)


def test_an_evicted_pod_is_named_for_an_hour():
    evicted = {"phase": "Failed", "reason": "Evicted", "message": "low on ephemeral-storage"}
    assert problem(**evicted).message == "a node ended a pod: Evicted: low on ephemeral-storage"
    assert problem(minutes=61, **evicted) is None


def test_a_loop_of_clean_exits_is_a_fault_too():
    looping = {"restartCount": 9, "lastState": {"terminated": {"exitCode": 0}}}
    assert problem(containerStatuses=[looping]).severity is Severity.FATAL


def test_a_pod_that_is_only_starting_has_no_problem():
    assert problem(containerStatuses=[{"state": {"running": {}}, "ready": False}]) is None


OFFERED = available_devices(
    {"metadata": {"name": "n"}, "status": {"allocatable": allocatable}}
    for allocatable in (
        {"cpu": "8", "nvidia.com/mig-1g.10gb": "7", "nvidia.com/mig-2g.20gb": "0", "nvidia.com/mig-1g.10gb.me": "1"},
        {"nvidia.com/gpu": "2"},
    )
)


@pytest.mark.parametrize("profile", ["1g.10gb", "1g.10gb+me", "7g.141gb", "1c.3g.40gb", "1g.24gb-me", "2g.48gb+me.all"])
def test_real_profile_names_are_not_refused(profile):
    template = Template.model_validate({"model": {"uri": "hf://a/b"}, "gpu": {"profile": profile}})
    assert problems.refusal(template, OFFERED) is None


def absence(**gpu):
    return problems.absence(Gpu(**gpu), provider.device_for(GpuRequest(Gpu(**gpu)), OFFERED), OFFERED, Severity.PASSING)


def test_a_resource_that_has_dropped_to_zero_is_not_offered():
    absent = absence(profile="2g.20gb")
    assert absent.message.endswith("This cluster offers 1g.10gb, 1g.10gb+me, whole GPUs.")


def test_whole_gpus_must_be_on_one_node():
    assert absence(count=2) is None
    assert absence(count=3).reason == "GPUsNotOffered"


@pytest.mark.parametrize(
    ("waiting", "reason"),
    [
        ("ImageInspectError", "ImagePullFailed"),
        ("RegistryUnavailable", "ImagePullFailed"),
        ("SignatureValidationFailed", "ImagePullFailed"),
        ("PreCreateHookError", "ConfigError"),
        ("AReasonOfALaterKubelet", "ConfigError"),
    ],
)
def test_every_unusual_wait_of_a_container_is_a_fault(waiting, reason):
    found = problem(containerStatuses=[{"image": "a/b", "state": {"waiting": {"reason": waiting, "message": "why"}}}])
    assert (found.reason, found.severity, found.message.endswith("why")) == (reason, Severity.LASTING, True)


@pytest.mark.parametrize(
    ("why", "reason", "severity"),
    [
        ('persistentvolumeclaim "modles" not found.', "ClaimMissing", Severity.LASTING),
        ('persistentvolumeclaim "models" is being deleted.', "ClaimMissing", Severity.LASTING),
        ("pod has unbound immediate PersistentVolumeClaims.", "ClaimNotBound", Severity.PASSING),
    ],
)
def test_a_claim_that_cannot_come_stalls_at_once(why, reason, severity):
    scheduled = {"type": "PodScheduled", "reason": "Unschedulable", "message": f"0/3 nodes are available: {why}"}
    found = problem(conditions=[scheduled])
    assert (found.reason, found.severity) == (reason, severity)


def test_a_download_that_fails_is_not_shown_as_one_that_goes_well():
    scenario = Scenario()
    stage = StartupStage("Downloading", "trying hf://a/b again: no connection", is_retrying=True)
    scenario.see(workloads={scenario.stable.name: WorkloadState(1, stage=stage)})
    assert scenario.condition("Ready") == ("False", "DownloadRetrying")
    assert "DownloadRetrying" in scenario.reasons


def vllm_pod(sidecar, server):
    status = {
        "initContainerStatuses": [{"name": "sidecar", "ready": False} | sidecar],
        "containerStatuses": [{"name": "server", "ready": False} | server],
    }
    return {"metadata": {"uid": "u", "name": "p", "creationTimestamp": START.isoformat()}, "status": status}


def failed(message):
    ended = {"exitCode": 1, "message": message, "finishedAt": START.isoformat()}
    return {"restartCount": 2, "lastState": {"terminated": ended}}


def test_a_sidecars_failure_counts_only_until_it_has_started():
    too_large = failed(f"{FailureReport(9000).to_log_line()}\n{TOO_LARGE}")
    found = examine({}, [vllm_pod(too_large, {})], {}, START)
    assert (found.problem.severity, found.weights_mib_at_oom) == (Severity.FATAL, 9000)
    assert found.restart.message.endswith(TOO_LARGE)
    assert examine({}, [vllm_pod(too_large | {"started": True}, {})], {}, START).problem is None
    found = examine({}, [vllm_pod(too_large | {"started": True}, failed("vLLM failed: why"))], {}, START)
    assert (found.problem.message, found.weights_mib_at_oom) == (
        "the server exited with code 1: vLLM failed: why",
        None,
    )


def test_a_pod_whose_sidecar_downloads_is_not_stuck():
    initializing = {"state": {"waiting": {"reason": "PodInitializing"}}}
    later = START + timedelta(minutes=1)
    assert is_stuck(vllm_pod(initializing, initializing), later)
    assert not is_stuck(vllm_pod({"state": {"running": {}}}, initializing), later)
