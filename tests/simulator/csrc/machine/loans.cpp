#include "machine/loans.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

namespace cudasim {
namespace {

size_t hash_of(Span span) { return std::hash<std::string_view>()({span.begin(), span.bytes}); }

}  // namespace

bool Loans::Loan::is_changed() const { return hash_of(span) != hash; }

void Loans::lend(const Stream& stream, Span span, Use use) {
  const Allocation* allocation = memory_.find(span.address);
  if (!allocation || allocation->device != kHost) {
    return;
  }
  std::vector<char> withheld;
  if (use == Use::kWrite) {
    withheld.assign(span.begin(), span.end());
    std::memset(span.begin(), kUnwrittenByte, span.bytes);
  }
  loans_.push_back({span, stream.latest_access("memcpy"), hash_of(span), std::move(withheld)});
}

void Loans::take_over(const Stream& stream, Span span, Use use) {
  end_if([&](const Loan& loan) {
    // Readers on different streams finish at different times, so each keeps its own loan.
    const bool both_read = use == Use::kRead && loan.withheld.empty();
    const bool is_shared = both_read && loan.access.stream != &stream;
    return !is_shared && overlap(loan.span, span);
  });
}

void Loans::end_finished(const Clock& host_seen) {
  end_if([&](const Loan& loan) { return loan.access.has_finished(host_seen); });
}

void Loans::end_overlapping(Span span) {
  end_if([&](const Loan& loan) { return overlap(loan.span, span); });
}

void Loans::end_changed() { end_if(&Loan::is_changed); }

void Loans::end_if(const std::function<bool(const Loan&)>& is_over) {
  std::erase_if(loans_, [&](const Loan& loan) {
    if (!is_over(loan)) {
      return false;
    }
    if (loan.is_changed()) {
      races_.report_unordered("a write by the host", loan.access, kHost);
    }
    std::ranges::copy(loan.withheld, loan.span.begin());
    return true;
  });
}

}  // namespace cudasim
