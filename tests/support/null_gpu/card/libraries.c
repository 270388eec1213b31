// cuBLAS, cuDNN, NCCL and NVML. They accept every problem, and need no memory of their own.
#include "card.h"

CREATES_HANDLE(cublasCreate_v2)
REPORTS(cublasLtMatmul, "cublas")
REPORTS(cublasGemmEx, "cublas")
REPORTS(cublasGemmStridedBatchedEx, "cublas")
REPORTS(cublasSgemm_v2, "cublas")
REPORTS(cublasSgemmStridedBatched, "cublas")

int cublasLtMatmulAlgoGetHeuristic(Handle library, Handle matmul, Handle a, Handle b, Handle c, Handle d,
                                   Handle preference, int wanted, void *algorithms, int *found) {
  *found = 1;
  return SUCCESS;
}

int cublasGetMathMode(Handle library, int *mode) {
  *mode = 0;
  return SUCCESS;
}

int cublasGetPointerMode_v2(Handle library, int *mode) { return cublasGetMathMode(library, mode); }

CREATES_HANDLE(cudnnCreate)
REPORTS(cudnnBackendExecute, "cudnn")

int cudnnBackendCreateDescriptor(int type, Handle *descriptor) {
  *descriptor = calloc(1, 64);
  return SUCCESS;
}

// From cudnn_graph.h.
enum { ATTRIBUTE_HEURISTIC_RESULTS = 202 };
enum { TYPE_BOOLEAN = 2, TYPE_INT64 = 3, TYPE_DESCRIPTOR = 15, TYPE_CHAR = 24 };

// Every graph has one engine, which has no notes and takes no workspace. Any single value is zero.
int cudnnBackendGetAttribute(Handle descriptor, int attribute, int type, long wanted, long *count, void *values) {
  int is_single = wanted == 1;
  if (count) {
    *count = attribute == ATTRIBUTE_HEURISTIC_RESULTS || (is_single && (type == TYPE_INT64 || type == TYPE_DESCRIPTOR));
  }
  if (values && is_single && type != TYPE_DESCRIPTOR) {
    size_t bytes = 4;
    if (type == TYPE_INT64) bytes = 8;
    if (type == TYPE_BOOLEAN || type == TYPE_CHAR) bytes = 1;
    memset(values, 0, bytes);
  }
  return SUCCESS;
}

// A communicator holds its number of ranks. It has no peers, so every collective returns at once.
int ncclCommInitRankConfig(int **communicator, int ranks) {
  *communicator = calloc(1, 64);
  **communicator = ranks;
  return SUCCESS;
}

int ncclCommSplit(int *parent, int colour, int key, int **communicator) {
  return ncclCommInitRankConfig(communicator, *parent);
}

int ncclCommCount(int *communicator, int *ranks) {
  *ranks = *communicator;
  return SUCCESS;
}

int ncclCommGetAsyncError(int *communicator, int *error) {
  *error = SUCCESS;
  return SUCCESS;
}

// The transfers between the outermost start and end of a group are one kernel.
static __thread int group_depth, transfers_in_group;

int ncclGroupStart(void) {
  group_depth++;
  return SUCCESS;
}

int ncclGroupEnd(void) {
  group_depth--;
  if (!group_depth && transfers_in_group) {
    transfers_in_group = 0;
    report("nccl", "ncclSendRecv");
  }
  return SUCCESS;
}

int ncclSend(void) {
  ncclGroupStart();
  transfers_in_group++;
  return ncclGroupEnd();
}

int ncclRecv(void) { return ncclSend(); }

REPORTS(ncclAllReduce, "nccl")
REPORTS(ncclAllGather, "nccl")
REPORTS(ncclReduceScatter, "nccl")
REPORTS(ncclAlltoAll, "nccl")
REPORTS(ncclBroadcast, "nccl")

ANSWERS(nvmlDeviceGetCount_v2, setting("NULL_GPU_COUNT", 1))

// Every link leads to an NVSwitch, unless NULL_GPU_NVLINK=0 leaves the cards with PCIe alone.
int nvmlDeviceGetNvLinkRemoteDeviceType(Handle device, unsigned link, int *type) {
  enum { NVML_NOT_SUPPORTED = 3, NVLINK_TO_SWITCH = 2 };
  *type = NVLINK_TO_SWITCH;
  return setting("NULL_GPU_NVLINK", 1) ? SUCCESS : NVML_NOT_SUPPORTED;
}
