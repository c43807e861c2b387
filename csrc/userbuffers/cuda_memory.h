// GPU memory that the ranks of one machine share.
#pragma once

#include <cuda.h>

#include "../kernels/launch.h"
#include "memory.h"

namespace te_backend::userbuffers {

// With `as_files`, it is shared as a file descriptor, and otherwise as a CUDA IPC handle.
std::unique_ptr<Allocator> cuda_allocator(int device, bool as_files);

// A call that may fail must not leave its error for the next launch to find.
inline void attempt(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  check(status);
}

void* driver_function(const char* name);

// Looked up at first use, so that importing needs no driver. cuda.h makes some names macros for a
// versioned one, which the driver does not know, so `text` is quoted before that happens.
#define DRIVER_FUNCTION(name, text)                                                        \
  ([] {                                                                                    \
    static const auto function = reinterpret_cast<decltype(&name)>(driver_function(text)); \
    return function;                                                                       \
  }())

#define TRY_DRIVER(name, ...) DRIVER_FUNCTION(name, #name)(__VA_ARGS__)

#define CALL_DRIVER(name, ...)                                                  \
  do {                                                                          \
    if (const CUresult status = DRIVER_FUNCTION(name, #name)(__VA_ARGS__)) {    \
      throw std::runtime_error(#name " failed with " + std::to_string(status)); \
    }                                                                           \
  } while (false)

}  // namespace te_backend::userbuffers
