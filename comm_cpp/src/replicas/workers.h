#pragma once

#include <gpucomm/primitives.h>

#include <functional>
#include <future>
#include <memory>

namespace gpucomm {

// Threads that stay alive between steps. A job never queues: it gets an idle thread or a new one,
// so jobs may wait for each other, and nested and concurrent steps cannot deadlock.
class Workers {
 public:
  Workers();
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  // Ends the idle threads. A busy one ends with its job.
  ~Workers();

  // Runs `job` as if on the calling thread: with its grad mode, autocast and other thread-local
  // state, and its current streams on `devices`. The job is destroyed before the future is ready.
  std::shared_future<void> start(std::function<void()> job, Devices devices);

 private:
  struct Pool;
  std::shared_ptr<Pool> pool_;
};

// Ranks that take turns, in order, because they draw from one device's random generator.
using Lane = std::vector<size_t>;
std::vector<Lane> lanes_of(Devices devices);

}  // namespace gpucomm
