// What the card says about itself, and its contexts, streams and events.
#include "card.h"

#include <dlfcn.h>
#include <unistd.h>

#define CUDA_VERSION 13000
#define RESERVED_SHARED_BYTES 1024  // of a multiprocessor's shared memory, which no block gets
#define STATIC_SHARED_BYTES 49152
#define REGISTERS 65536
#define CLOCK_KHZ 1980000
#define BUS_BITS 5120

static const Card CARDS[] = {
    {"h100", "NVIDIA H100 80GB HBM3", 9, 0, 132, 232448, 81079},
    {"b200", "NVIDIA B200", 10, 0, 148, 232448, 182632},
    {"a100", "NVIDIA A100-SXM4-80GB", 8, 0, 108, 166912, 81152},
    {"v100", "Tesla V100-SXM2-32GB", 7, 5, 80, 98304, 32494},  // it says 7.5, since CUDA 13 builds nothing for 7.0
};

const Card *card(void) {
  const char *wanted = getenv("NULL_GPU_CARD");
  if (!wanted) return &CARDS[0];
  for (size_t index = 0; index < sizeof CARDS / sizeof *CARDS; index++) {
    if (!strcmp(CARDS[index].key, wanted)) return &CARDS[index];
  }
  fprintf(stderr, "NULL_GPU_CARD=%s names no card of the null GPU.\n", wanted);
  abort();
}

long setting(const char *variable, long otherwise) {
  const char *value = getenv(variable);
  return value ? atol(value) : otherwise;
}

size_t memory_bytes(void) { return (size_t)setting("NULL_GPU_MIB", card()->memory_mib) << 20; }

// As with a real driver, a fork of a process that has started it cannot use it.
int cuInit(void) {
  static pid_t first_user;
  if (!first_user) first_user = getpid();
  return first_user == getpid() ? SUCCESS : cudaErrorInitializationError;
}

int cudaGetDeviceCount(int *count) {
  *count = setting("NULL_GPU_COUNT", 1);
  return cuInit();
}

static __thread int device_of_thread;

int current_device(void) { return device_of_thread; }

int cudaSetDevice(int device) {
  device_of_thread = device;
  return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return SUCCESS;
}

ANSWERS(cudaGetDevice, device_of_thread)
ANSWERS(cuCtxGetDevice, device_of_thread)
ANSWERS(cudaDriverGetVersion, CUDA_VERSION)
ANSWERS(cuDriverGetVersion, CUDA_VERSION)
ANSWERS(cudaDeviceCanAccessPeer, 1)  // as it is over PCIe too

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .major = card()->major,
      .minor = card()->minor,
      .totalGlobalMem = memory_bytes(),
      .multiProcessorCount = card()->multiprocessors,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = REGISTERS,
      .regsPerMultiprocessor = REGISTERS,
      .sharedMemPerBlock = STATIC_SHARED_BYTES,
      .sharedMemPerBlockOptin = card()->shared_bytes,
      .sharedMemPerMultiprocessor = card()->shared_bytes + RESERVED_SHARED_BYTES,
      .l2CacheSize = 50 << 20,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .memoryBusWidth = BUS_BITS,
      .pciBusID = device,
  };
  strcpy(properties->name, card()->name);
  return SUCCESS;
}

static int attribute_of(enum cudaDeviceAttr attribute) {
  struct cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, 0);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return properties.major;
    case cudaDevAttrComputeCapabilityMinor: return properties.minor;
    case cudaDevAttrMultiProcessorCount: return properties.multiProcessorCount;
    case cudaDevAttrWarpSize: return properties.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return properties.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return properties.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return properties.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return properties.maxGridSize[2];
    case cudaDevAttrMaxRegistersPerBlock: return REGISTERS;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return REGISTERS;
    case cudaDevAttrMaxSharedMemoryPerBlock: return properties.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return properties.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return properties.sharedMemPerMultiprocessor;
    case cudaDevAttrClockRate: return CLOCK_KHZ;
    case cudaDevAttrMemoryClockRate: return CLOCK_KHZ;
    case cudaDevAttrGlobalMemoryBusWidth: return BUS_BITS;
    default: return 0;
  }
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
  *value = attribute_of(attribute);
  return SUCCESS;
}

// The driver numbers the attributes as the runtime does.
int cuDeviceGetAttribute(int *value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }

int cudaDeviceGetPCIBusId(char *id, int length, int device) {
  snprintf(id, length, "0000:%02x:00.0", device);
  return SUCCESS;
}

CREATES_HANDLE(cuCtxGetCurrent)
CREATES_HANDLE(cuDevicePrimaryCtxRetain)

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = 1;
  return SUCCESS;
}

CREATES_HANDLE(cudaStreamCreate)
CREATES_HANDLE(cudaStreamCreateWithFlags)
CREATES_HANDLE(cudaStreamCreateWithPriority)
CREATES_HANDLE(cudaEventCreate)
CREATES_HANDLE(cudaEventCreateWithFlags)

REPORTS(cudaStreamSynchronize, "wait")
REPORTS(cudaDeviceSynchronize, "wait")
REPORTS(cudaEventSynchronize, "wait")

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = 0;
  *highest = -5;
  return SUCCESS;
}

int cudaStreamIsCapturing(Handle stream, int *status) {
  *status = cudaStreamCaptureStatusNone;
  return SUCCESS;
}

int cudaStreamGetCaptureInfo(Handle stream, int *status) { return cudaStreamIsCapturing(stream, status); }

// Every kernel takes as long as any other, and long enough that a benchmark repeats it only a few times.
int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 25;
  return SUCCESS;
}

static int succeed(void) { return SUCCESS; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return SUCCESS;
}

// NVRTC asks for the driver's private cache, and does without.
int cuGetExportTable(void) { return cudaErrorNotSupported; }

int cuGetErrorString(int error, const char **text) {
  *text = "the null GPU refused it";
  return SUCCESS;
}
