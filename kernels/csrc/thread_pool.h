// The process's worker threads, shared by all kernels.
#pragma once

#include "ops.h"

namespace tectum {

// Sets how many threads run a job, the caller included.
void set_thread_count(int count);

// How many tasks a job should have, so that no thread idles for long at its end.
Index worthwhile_tasks();

void run_tasks(Index count, void (*task)(const void* context, Index index), const void* context);

// Calls body(0) ... body(count - 1), in any order and on any thread. The body must not throw.
template <class Body>
void parallel_for(Index count, const Body& body) {
  run_tasks(
      count, [](const void* context, Index index) { (*static_cast<const Body*>(context))(index); },
      &body);
}

}  // namespace tectum
