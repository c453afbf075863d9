#pragma once

#include <functional>
#include <vector>

#include "machine/memory.h"
#include "machine/races.h"

namespace cudasim {

// Pinned bytes belong to a copy until the host knows that it has finished. The host's loads and
// stores cannot be intercepted, so a loan checks them by content: bytes that change are a race,
// and a result is withheld until the loan ends.
class Loans {
 public:
  Loans(Memory& memory, RaceDetector& races) : memory_(memory), races_(races) {}

  // Lends `span`, if it is pinned, to the copy enqueued last on `stream`.
  void lend(const Stream& stream, Span span, Use use);
  // Call before a stream uses memory that may be on loan.
  void take_over(const Stream& stream, Span span, Use use);

  void end_finished(const Clock& host_seen);
  void end_overlapping(Span span);
  void end_changed();

 private:
  struct Loan {
    Span span;
    Access access;
    size_t hash;                 // of the bytes as the copy left them
    std::vector<char> withheld;  // what a copy to the host has yet to deliver

    bool is_changed() const;
  };

  // Delivers the chosen loans' results, and reports those whose bytes the host has changed.
  void end_if(const std::function<bool(const Loan&)>& is_over);

  Memory& memory_;
  RaceDetector& races_;
  std::vector<Loan> loans_;
};

}  // namespace cudasim
