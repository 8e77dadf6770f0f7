// Scratch space that is too large for a thread's stack.
#pragma once

#include <memory>

namespace tectum {
namespace {

// Each thread makes one of each type when it first needs it.
template <class Memory>
Memory& thread_memory() {
  thread_local const std::unique_ptr<Memory> memory(new Memory);
  return *memory;
}

}  // namespace
}  // namespace tectum
