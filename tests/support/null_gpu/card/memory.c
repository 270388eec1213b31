// The card's memory is address space of the host. No kernel touches it, so it takes no real memory.
#include "card.h"

#include <pthread.h>
#include <sys/mman.h>

#define PAGE_BYTES (2UL << 20)  // the card's, to which its addresses are aligned
#define MAX_SPANS (1 << 16)

typedef struct {
  char *start;  // null once it is freed
  size_t bytes;
  enum cudaMemoryType type;
} Span;

static Span spans[MAX_SPANS];
static int num_spans;
static size_t used_bytes;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *new_span(size_t bytes, enum cudaMemoryType type) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = mmap(NULL, bytes + PAGE_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  pthread_mutex_lock(&lock);
  if (start == MAP_FAILED || num_spans == MAX_SPANS) {
    fprintf(stderr, "The null GPU has no address space for %zu more bytes.\n", bytes);
    abort();
  }
  start += -(size_t)start % PAGE_BYTES;
  spans[num_spans++] = (Span){.start = start, .bytes = bytes, .type = type};
  pthread_mutex_unlock(&lock);
  return start;
}

static Span *span_holding(char *address) {
  for (Span *span = spans; span < spans + num_spans; span++) {
    if (span->start && span->start <= address && address < span->start + span->bytes) return span;
  }
  return NULL;
}

static int take(size_t bytes) {
  if (used_bytes + bytes > memory_bytes()) return cudaErrorMemoryAllocation;
  used_bytes += bytes;
  return SUCCESS;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *total_bytes = memory_bytes();
  *free_bytes = memory_bytes() - used_bytes;
  return SUCCESS;
}

int cudaMalloc(void **address, size_t bytes) {
  int error = take(bytes);
  if (!error) *address = new_span(bytes, cudaMemoryTypeDevice);
  return error;
}

int cudaFree(void *address) {
  Span *span = span_holding(address);
  if (span) {
    used_bytes -= span->bytes;
    munmap(span->start, span->bytes);
    span->start = NULL;
  }
  return SUCCESS;
}

int cudaHostAlloc(void **address, size_t bytes) {
  *address = new_span(bytes, cudaMemoryTypeHost);
  return SUCCESS;
}

int cudaGetSymbolAddress(void **address) {
  *address = new_span(4096, cudaMemoryTypeDevice);
  return SUCCESS;
}

// Expandable segments reserve addresses, and then back them page by page. A page's handle is its size.
int cuMemAddressReserve(void **address, size_t bytes) {
  *address = new_span(bytes, cudaMemoryTypeDevice);
  return SUCCESS;
}

int cuMemCreate(size_t *handle, size_t bytes) {
  *handle = bytes;
  return take(bytes);
}

int cuMemRelease(size_t handle) {
  used_bytes -= handle;
  return SUCCESS;
}

int cuMemGetAllocationGranularity(size_t *bytes) {
  *bytes = PAGE_BYTES;
  return SUCCESS;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, char *address) {
  Span *span = span_holding(address);
  *attributes = (struct cudaPointerAttributes){
      .type = span ? span->type : cudaMemoryTypeUnregistered,
      .device = current_device(),
      .devicePointer = address,
      .hostPointer = address,
  };
  return SUCCESS;
}

// Triton's launcher asks for a pointer's address on the device.
int cuPointerGetAttribute(void **answer, int attribute, void *address) {
  *answer = address;
  return SUCCESS;
}

// The last small upload. The ranks agree on their votes and their memory by a reduction in place over one of those.
static struct {
  void *address;
  size_t bytes;
  char contents[256];
} upload;

// With NULL_GPU_COPIES=1 the bytes really move. Otherwise the host reads zeros, unless it reads that upload back.
int cudaMemcpyAsync(void *target, void *source, size_t bytes, enum cudaMemcpyKind direction) {
  report("copy", "memcpy");
  if (setting("NULL_GPU_COPIES", 0)) {
    memmove(target, source, bytes);
  } else if (direction == cudaMemcpyHostToDevice && bytes <= sizeof upload.contents) {
    upload.address = target;
    upload.bytes = bytes;
    memcpy(upload.contents, source, bytes);
  } else if (direction == cudaMemcpyDeviceToHost) {
    memset(target, 0, bytes);
    if (source == upload.address && bytes == upload.bytes) memcpy(target, upload.contents, bytes);
    upload.address = NULL;
  }
  return SUCCESS;
}

int cudaMemcpy(void *target, void *source, size_t bytes, enum cudaMemcpyKind direction) {
  report("wait", "cudaMemcpy");
  return cudaMemcpyAsync(target, source, bytes, direction);
}

int cudaMemsetAsync(void *target, int value, size_t bytes) {
  report("copy", "memset");
  if (setting("NULL_GPU_COPIES", 0)) memset(target, value, bytes);
  return SUCCESS;
}
