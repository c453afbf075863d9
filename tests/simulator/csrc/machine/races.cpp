#include "machine/races.h"

#include <iterator>
#include <sstream>

namespace cudasim {
namespace {

constexpr size_t kMaxRacesPerReport = 100;

// Splits the allocation's ranges at both ends of `span`, and returns the bounds of those inside.
auto ranges_within(Allocation& allocation, Span span) {
  const auto split_at = [&history = allocation.history](const char* edge) {
    const History& enclosing = std::prev(history.upper_bound(edge))->second;
    return history.emplace(edge, enclosing).first;
  };
  return std::pair{split_at(span.begin()), split_at(span.end())};
}

}  // namespace

void RaceDetector::touch(const Stream& stream, Span span, Use use, const char* operation) {
  Allocation* allocation = span.empty() ? nullptr : memory_.find(span.address);
  if (!allocation) {
    return;
  }
  if (span.end() > allocation->span.end()) {
    report(std::string(operation) + " runs past the end of an allocation");
    return;
  }
  const Access access = stream.latest_access(operation);
  const auto [first, last] = ranges_within(*allocation, span);
  for (auto range = first; range != last; ++range) {
    History& history = range->second;
    check(history, stream.seen, use, operation, allocation->device);
    if (use == Use::kRead) {
      std::erase_if(history.reads, [&](const Access& read) { return read.stream == &stream; });
      history.reads.push_back(access);
    }
  }
  if (use == Use::kWrite) {  // it supersedes all that came before, so the ranges merge
    allocation->history.erase(std::next(first), last);
    first->second = History{access, {}};
  }
}

void RaceDetector::touch_from_host(const Clock& host_seen, Span span, Use use) {
  Allocation* allocation = span.empty() ? nullptr : memory_.find(span.address);
  if (!allocation) {
    return;
  }
  const auto [first, last] = ranges_within(*allocation, span);
  for (auto range = first; range != last; ++range) {
    check(range->second, host_seen, use, "the host", allocation->device);
  }
}

void RaceDetector::check(const History& range, const Clock& seen, Use use, const char* operation,
                         int memory_device) {
  if (range.write && !range.write->has_finished(seen)) {
    report_unordered(operation, *range.write, memory_device);
  }
  if (use == Use::kRead) {
    return;
  }
  for (const Access& read : range.reads) {
    if (!read.has_finished(seen)) {
      report_unordered(operation, read, memory_device);
    }
  }
}

void RaceDetector::report(const std::string& race) {
  if (races_.size() < kMaxRacesPerReport) {
    races_.push_back(race);
  }
}

void RaceDetector::report_unordered(const char* operation, const Access& earlier,
                                    int memory_device) {
  std::ostringstream race;
  race << operation << " is not ordered after " << earlier.operation << " on stream "
       << earlier.stream->id << " of device " << earlier.stream->device << " (memory of device "
       << memory_device << ")";
  report(race.str());
}

}  // namespace cudasim
