// Kernels are reported by name, and never run. A launch that a card would refuse is refused.
#include "card.h"

#define MAX_GRID_HEIGHT 65535  // in y and z
#define NAME_SLOTS (1 << 18)

static void (*listener)(const char *kind, const char *name);

// For `events.py`. Null ends the listening.
void null_gpu_listen(void (*new_listener)(const char *kind, const char *name)) { listener = new_listener; }

void report(const char *kind, const char *name) {
  if (listener) listener(kind, name);
}

static int launch(const char *kind, const char *name, dim3 grid, size_t shared_bytes) {
  report(kind, name ? name : "unnamed");
  int is_empty = !grid.x || !grid.y || !grid.z;
  int is_too_large = grid.y > MAX_GRID_HEIGHT || grid.z > MAX_GRID_HEIGHT || shared_bytes > card()->shared_bytes;
  return is_empty || is_too_large ? cudaErrorInvalidConfiguration : SUCCESS;
}

// Kernels that were compiled into PyTorch register their names as it loads. This is a hash table of those.
typedef struct {
  void *function;
  const char *name;
} Named;

static Named names[NAME_SLOTS];

static Named *slot_of(void *function) {
  size_t index = (size_t)function / 16 % NAME_SLOTS;
  while (names[index].function && names[index].function != function) index = (index + 1) % NAME_SLOTS;
  return &names[index];
}

Handle __cudaRegisterFatBinary(void) { return calloc(1, 64); }

void __cudaRegisterFunction(Handle module, void *function, const char *name) {
  *slot_of(function) = (Named){.function = function, .name = name};
}

int __cudaGetKernel(void **kernel, void *function) {
  *kernel = function;
  return SUCCESS;
}

// `kernel<<<grid, block>>>()` pushes its configuration, and the kernel's stub pops it again.
typedef struct {
  dim3 grid, block;
  size_t shared_bytes;
  Handle stream;
} Configuration;

static __thread Configuration pushed;
static __thread int last_error;

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, Handle stream) {
  pushed = (Configuration){.grid = grid, .block = block, .shared_bytes = shared_bytes, .stream = stream};
  return SUCCESS;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, Handle *stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return SUCCESS;
}

int cudaLaunchKernel(void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes) {
  last_error = launch("aten", slot_of(function)->name, grid, shared_bytes);
  return last_error;
}

int __cudaLaunchKernel(void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes) {
  return cudaLaunchKernel(function, grid, block, arguments, shared_bytes);
}

int cudaLaunchKernelExC(cudaLaunchConfig_t *config, void *function) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, NULL, config->dynamicSmemBytes);
}

int cudaGetLastError(void) {
  int error = last_error;
  last_error = SUCCESS;
  return error;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  int architecture = 10 * card()->major + card()->minor;
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = architecture, .binaryVersion = architecture};
  return SUCCESS;
}

ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
ANSWERS(cuOccupancyMaxActiveClusters, 2)

// Kernels that Triton or NVRTC has built go through the driver. The handle of such a kernel is its name.
CREATES_HANDLE(cuModuleLoad)
CREATES_HANDLE(cuModuleLoadData)

int cuModuleGetFunction(char **function, Handle module, const char *name) {
  *function = strdup(name);
  return SUCCESS;
}

int cuFuncGetAttribute(int *value, int attribute) {
  enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGISTERS = 4 };
  *value = 0;
  if (attribute == MAX_THREADS_PER_BLOCK) *value = 1024;
  if (attribute == NUM_REGISTERS) *value = 32;
  return SUCCESS;
}

int cuLaunchKernel(char *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes) {
  return launch("built", function, (dim3){grid_x, grid_y, grid_z}, shared_bytes);
}

// The start of the driver's CUlaunchConfig.
typedef struct {
  dim3 grid, block;
  unsigned shared_bytes;
} DriverConfiguration;

int cuLaunchKernelEx(DriverConfiguration *config, char *function) {
  return launch("built", function, config->grid, config->shared_bytes);
}
