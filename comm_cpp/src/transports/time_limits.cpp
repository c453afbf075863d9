#include "time_limits.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/env.h>

#include <sstream>
#include <thread>

namespace gpucomm::transports {
namespace {

constexpr Seconds kLongestLimit{1e6};
// The wait includes whatever was queued before the transfer.
constexpr Seconds kDefaultWait{600};
// CUDA's own wait spins too. After this long, a little more latency does not matter.
constexpr Seconds kSpin{0.01};

template <typename Work>
void poll_until_done(const Work& work) {
  using Clock = std::chrono::steady_clock;
  const c10::DeviceGuard guard(work.device());
  const auto started = Clock::now();
  while (!work.query()) {
    if (const Seconds waited = Clock::now() - started; waited > kSpin) {
      const auto limit = time_limit("GPUCOMM_WAIT_TIMEOUT", kDefaultWait);
      TORCH_CHECK(waited < limit, "gpucomm: a transfer between the CPU and ", work.device(),
                  ", or the work queued before it, did not finish within ", limit.count(),
                  " s. Run `gpucomm doctor`, or set a larger GPUCOMM_WAIT_TIMEOUT if the GPU was "
                  "only busy");
      std::this_thread::sleep_for(waited > 100 * kSpin ? kSpin : kSpin / 200);
    }
  }
  work.synchronize();  // returns at once, and is how profilers and sanitizers learn of the wait
}

}  // namespace

Seconds time_limit(const char* variable, Seconds fallback) {
  const auto setting = c10::utils::get_env(variable);
  if (!setting || setting->empty()) {
    return fallback;
  }
  std::istringstream text(*setting);
  double seconds = 0;
  std::string unit;
  text >> seconds >> unit >> std::ws;
  TORCH_CHECK_VALUE(seconds > 0 && text.eof() && (unit.empty() || unit == "s" || unit == "S"),
                    "gpucomm: ", variable, " is '", *setting,
                    "', but must be a number of seconds above 0");
  return std::min(Seconds(seconds), kLongestLimit);
}

void finish(const c10::Event& event) { poll_until_done(event); }

void finish(c10::Stream stream) { poll_until_done(stream); }

}  // namespace gpucomm::transports
