"""Which host a failure is laid at, and which failures are a lack of memory."""

import signal

import pytest

from shardsmith.errors import HostError, OutOfMemoryError, RunError
from shardsmith.launch.failures import Ending, describe_exception, first_failure
from shardsmith.launch.hosts import Host
from shardsmith.launch.launcher import Launcher


class Nearby(Host):
    def address(self):
        return "127.0.0.1"


@pytest.fixture(scope="module")
def three_hosts():
    with Launcher(["support.hanging"], hosts=[Nearby(name) for name in "abc"]) as launcher:
        yield launcher


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    ("roles", "faulty", "message"),
    [
        (["timeout", "hung", "timeout"], "b", "Rank 1 on b hung: it stood still"),
        (["timeout", "waiting", "frozen"], "c", "Rank 2 on c is frozen"),
        (["lost peer", "lost peer", "killed"], "c", "Rank 2 on c was killed by SIGKILL"),
        (["lost peer", "ecc", "waiting"], "b", "Rank 1 on b failed: .*uncorrectable ECC"),
        (["waiting past its limit", "hung past its limit", "driver past its limit"], "b", "Rank 1 on b hung in "),
        (["waiting past its limit", "waiting past its limit", "hung"], "c", "Rank 2 on c hung"),
        # No evidence:
        (["timeout", "waiting", "driver"], None, "Rank 0 on a failed: .*collective operation timeout"),
        (["abort", "waiting", "waiting"], None, "Rank 0 on a was killed by SIGABRT"),
        (["abort", "hung", "waiting"], None, "Rank 0 on a was killed by SIGABRT"),  # b may only be compiling
        (["abort", "frozen", "waiting"], None, "Rank 0 on a was killed by SIGABRT"),
        (["lost peer late", "hung", "waiting"], None, "Rank 0 on a failed: .*remote process exited"),
        (["waiting past its limit"] * 3, None, "The ranks hung: step 7 took more than 4 s"),
        (["timeout", "hung", "hung"], None, "hung: it stood still"),  # as when a shared file system stalls
    ],
    ids=lambda value: ", ".join(value) if isinstance(value, list) else "",
)
def test_only_evidence_blames_a_host(three_hosts, tmp_path, roles, faulty, message):
    with pytest.raises(RunError, match=message) as raised:
        three_hosts.run("support.hanging:behave", roles, 3, tmp_path)
    assert (raised.value.host if isinstance(raised.value, HostError) else None) == faulty


def test_a_long_silence_is_evidence_beside_a_crash():
    assert first_failure({0: Ending(-signal.SIGABRT, 0, {}, "a"), 1: Ending(None, 200, {}, "b")}, None).host == "b"


def test_an_abort_for_lack_of_memory_is_no_hosts_fault_and_is_not_read_twice(three_hosts, tmp_path):
    with pytest.raises(OutOfMemoryError, match="Rank 1 on b ran out of memory: Failed to CUDA calloc"):
        three_hosts.run("support.hanging:behave", ["lost peer", "calloc", "waiting"], 3, tmp_path)
    with pytest.raises(HostError, match="Rank 1 on b hung"):  # a restart appends to the same logs
        three_hosts.run("support.hanging:behave", ["timeout", "hung", "waiting"], 3, tmp_path)


def test_hosts_that_all_fail_to_start_are_not_blamed():
    hosts = [Nearby(name) for name in "abc"]
    with Launcher(["no_such_module"], hosts=hosts[:2], spares=hosts[2:]) as launcher:
        with pytest.raises(RunError, match=r"on a did not start.*no_such_module") as raised:
            launcher.run("os:getenv", "HOME", 2)
        assert not isinstance(raised.value, HostError) and launcher.hosts == hosts[:2]


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB.",
        "CUDA error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY",
        "cudaErrorMemoryAllocation",
        "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nLast error:\nFailed to CUDA calloc 10485760 bytes",
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nFailed to CUDA calloc async 608 bytes",
        "ncclUnhandledCudaError\nLast error:\nFailed to CUDA host alloc 2147483648 bytes",
        "ncclUnhandledCudaError\nLast error:\nFailed to CUDA malloc 2097152 bytes",
        "ncclUnhandledCudaError\nLast error:\nCuda failure 2 'out of memory'",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "HIP out of memory. Tried to allocate 2.00 GiB.",
        "HIP error: hipErrorOutOfMemory",
        "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
        "CUDA error: rocblas_status_memory_error when calling `rocblas_gemm_ex`",
        "miopenStatusAllocFailed",
        "HSA_STATUS_ERROR_OUT_OF_RESOURCES: The runtime failed to allocate the necessary resources.",
        "UR backend failed. UR backend returns:39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
    ],
)
def test_each_librarys_lack_of_memory(message):
    wrapper = RuntimeError("Failed to run stage backward")
    wrapper.__cause__ = RuntimeError(message)
    for error in (wrapper, wrapper.__cause__):
        assert describe_exception(error) == {"kind": "oom", "message": f"RuntimeError: {message.splitlines()[-1]}"}


@pytest.mark.parametrize(
    "message",
    [
        "out of resource: shared memory, Required: 131072, Hardware limit: 101376",
        "CUDA error: too many resources requested for launch (cudaErrorLaunchOutOfResources)",
        "CUDA error: an illegal memory access was encountered",
    ],
)
def test_other_errors_that_speak_of_memory(message):
    assert describe_exception(RuntimeError(message))["kind"] == "error"
