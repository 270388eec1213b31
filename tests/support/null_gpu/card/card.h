// A test double of CUDA's runtime and driver, cuBLAS, cuDNN, NCCL and NVML: a card whose kernels do nothing.
//
// These files define the functions whose answers matter. `build.py` adds every other one, which only succeeds.
// A definition names only the leading arguments that it reads, which the C calling convention allows.
#pragma once
#define _GNU_SOURCE
#include <driver_types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SUCCESS 0

typedef void *Handle;

typedef struct {
  const char *key;  // as in NULL_GPU_CARD
  const char *name;
  int major, minor;
  int multiprocessors;
  int shared_bytes;  // the most that one block may ask for
  size_t memory_mib;
} Card;

// The environment is read at every call, so that each fork of one server can choose its own card.
const Card *card(void);
long setting(const char *variable, long otherwise);
size_t memory_bytes(void);
int current_device(void);

// Tells the listener, if there is one, of a launch, a wait or a transfer.
void report(const char *kind, const char *name);

// Defines a function that hands out a new opaque handle through its first argument.
#define CREATES_HANDLE(function)  \
  int function(Handle *handle) {  \
    *handle = calloc(1, 64);      \
    return SUCCESS;               \
  }

// Defines a function that answers with an integer through its first argument.
#define ANSWERS(function, value)  \
  int function(int *answer) {     \
    *answer = (value);            \
    return SUCCESS;               \
  }

// Defines a function that only reports that it was called.
#define REPORTS(function, kind)   \
  int function(void) {            \
    report(kind, #function);      \
    return SUCCESS;               \
  }
