"""Which errors are faults of the device, by the messages that each library gives."""

import pytest
import torch

from tectum.runtime.errors import InvalidRequest
from tectum.runtime.watchdog import Watchdog

FAULTS = [
    RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"),
    RuntimeError("CUDA driver error: unspecified launch failure"),
    RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(...)`"),
    RuntimeError("cuBLAS error: CUBLAS_STATUS_INTERNAL_ERROR"),
    RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
    RuntimeError("NCCL error in: NCCLUtils.cpp:77, remote process exited"),
    RuntimeError("NCCL communicator was aborted on rank 0."),
    Exception("DSLCudaRuntimeError: CUDA_ERROR_ILLEGAL_ADDRESS (error code: 700)"),
    RuntimeError("cudaErrorLaunchFailure"),
    torch.AcceleratorError("uncorrectable ECC error encountered"),
    torch.distributed.DistBackendError("the watchdog caught a collective's timeout"),
]
OTHERS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    torch.AcceleratorError("CUDA error: out of memory"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    Exception("DSLCudaRuntimeError: CUDA_ERROR_OUT_OF_MEMORY (error code: 2)"),
    InvalidRequest("there is no adapter named 'CUDA error'"),
    ValueError("shapes do not match"),
]


def problem_after(error):
    watchdog = Watchdog(60)
    watchdog.failed("request", error)
    watchdog.succeeded()
    return watchdog.problem()


@pytest.mark.parametrize("error", FAULTS, ids=str)
def test_each_librarys_device_fault_fails_health(error):
    assert problem_after(error) == f"the device has faulted: {error}"


@pytest.mark.parametrize("error", OTHERS, ids=str)
def test_a_lack_of_memory_or_a_bad_request_does_not(error):
    assert problem_after(error) == ""


def test_a_fault_is_found_behind_the_error_that_it_caused():
    error = RuntimeError("the capture failed")
    error.__context__ = FAULTS[0]
    assert problem_after(error) == f"the device has faulted: {FAULTS[0]}"
