#include "workers.h"

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>
#include <c10/util/thread_name.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "../streams.h"

namespace gpucomm {

struct Workers::Pool {
  struct Worker {
    std::thread thread;
    std::condition_variable wake;
    std::function<void()> job;
    std::promise<void> finished;
    bool is_busy = false;
  };

  void serve(Worker& worker) {
    c10::setThreadName("gpucomm_worker");
    at::init_num_threads();
    std::unique_lock lock(mutex);
    while (true) {
      worker.wake.wait(lock, [&] { return worker.is_busy || is_closed; });
      if (!worker.is_busy) {
        return;
      }
      auto finished = std::move(worker.finished);
      lock.unlock();
      std::exception_ptr error;
      try {
        std::exchange(worker.job, nullptr)();
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      lock.lock();
      worker.is_busy = false;  // first, so that the caller's next step finds this thread idle
      error ? finished.set_exception(error) : finished.set_value();
    }
  }

  // A forked child has none of the threads, and the mutex may have been held by one.
  bool is_inherited() const { return process != getpid(); }

  const pid_t process = getpid();
  std::mutex mutex;
  std::vector<std::unique_ptr<Worker>> workers;
  bool is_closed = false;
};

Workers::Workers() : pool_(std::make_shared<Pool>()) {}

Workers::~Workers() {
  if (pool_->is_inherited()) {
    return;  // the parent's threads, which never run here, keep the pool from being destroyed
  }
  std::vector<std::thread> idle;
  {
    const std::lock_guard lock(pool_->mutex);
    pool_->is_closed = true;
    for (const auto& worker : pool_->workers) {
      worker->wake.notify_one();
      worker->is_busy ? worker->thread.detach() : idle.push_back(std::move(worker->thread));
    }
  }
  std::ranges::for_each(idle, &std::thread::join);
}

std::shared_future<void> Workers::start(std::function<void()> job, Devices devices) {
  if (pool_->is_inherited()) {
    pool_ = std::make_shared<Pool>();
  }
  std::function<void()> as_caller = [job = std::move(job), state = at::ThreadLocalState(),
                                     streams = current_streams(devices)] {
    const at::ThreadLocalStateGuard state_guard(state);
    const c10::MultiStreamGuard stream_guard(streams);
    job();
  };
  const std::lock_guard lock(pool_->mutex);
  auto& workers = pool_->workers;
  // The first idle one, so that a rank keeps its thread, and its cuBLAS handle, from step to step.
  auto idle = std::ranges::find(workers, false, &Pool::Worker::is_busy);
  if (idle == workers.end()) {
    auto worker = std::make_unique<Pool::Worker>();
    worker->thread = std::thread([pool = pool_, self = worker.get()] { pool->serve(*self); });
    idle = workers.insert(workers.end(), std::move(worker));
  }
  auto& worker = **idle;
  worker.job = std::move(as_caller);
  worker.finished = {};
  worker.is_busy = true;
  worker.wake.notify_one();
  return worker.finished.get_future().share();
}

std::vector<Lane> lanes_of(Devices devices) {
  std::vector<Lane> lanes;
  for (size_t rank = 0; rank < devices.size(); ++rank) {
    const auto lane = std::ranges::find(lanes, devices[rank],
                                        [&](const Lane& other) { return devices[other[0]]; });
    (lane == lanes.end() ? lanes.emplace_back() : *lane).push_back(rank);
  }
  return lanes;
}

}  // namespace gpucomm
