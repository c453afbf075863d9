// Streams, and the graphs they capture.
#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "machine/clock.h"
#include "machine/span.h"

namespace cudasim {

// Polling reports "not ready" this often first, so that lucky timing hides no race.
constexpr int kPollsBeforeReady = 20;

// The id of a stream until its first use. PyTorch creates them by the dozen, and every id
// lengthens every clock.
constexpr size_t kUnusedStream = SIZE_MAX;

struct Stream;

struct Graph {
  using Node = std::function<void(Stream& replays_on)>;

  // Captured work runs once during capture, so that later steps see sane values. What it is about
  // to overwrite is saved, and restored when the capture ends.
  void save(Span span);
  void restore_saved();

  struct SavedBytes {
    Span span;
    std::vector<char> contents;
  };

  unsigned long long id;
  std::thread::id thread = std::this_thread::get_id();
  // Whose calls may spoil the capture, by its mode.
  bool binds_own_thread = false;
  bool binds_all_threads = false;
  bool is_spoiled = false;
  std::vector<Node> nodes = {};
  std::vector<SavedBytes> saved = {};
};

// One operation's use of memory.
struct Access {
  const Stream* stream;
  uint64_t tick;
  const char* operation;

  bool has_finished(const Clock& seen) const;
};

struct Stream {
  // An access by the operation that was enqueued last.
  Access latest_access(const char* operation) const { return {this, seen.ticks_of(id), operation}; }

  // Both append to `capture`. Work must be joined before the capture ends; an ordering need not be.
  void capture_work(Graph::Node node);
  void capture_ordering(Graph::Node node);

  size_t id;
  int device;
  Clock seen = {};  // what has finished once all its work has
  double free_at_us = 0;
  uint64_t event_polls = 0;

  Graph* capture = nullptr;
  Clock captured = {};       // as `seen`, for the work of the capture
  Stream* branch = nullptr;  // where its nodes replay, if it joined a capture begun elsewhere
};

inline bool Access::has_finished(const Clock& seen) const {
  return seen.ticks_of(stream->id) >= tick;
}

}  // namespace cudasim
