#include "machine/stream.h"

#include <algorithm>
#include <utility>

#include "machine/machine.h"

namespace cudasim {

void Graph::save(Span span) {
  // A graph's own memory keeps its values, since a later capture may compute with them.
  const Allocation* allocation = Machine::get().memory.find(span.address);
  if (!allocation || !allocation->is_for_graphs) {
    saved.push_back({span, {span.begin(), span.end()}});
  }
}

void Graph::restore_saved() {
  // Newest first, so that bytes overwritten twice end up with their oldest value.
  while (!saved.empty()) {
    std::ranges::copy(saved.back().contents, saved.back().span.begin());
    saved.pop_back();
  }
}

void Stream::capture_work(Graph::Node node) {
  captured.tick(id);
  capture_ordering(std::move(node));
}

void Stream::capture_ordering(Graph::Node node) {
  capture->nodes.push_back([node = std::move(node), branch = branch](Stream& launched_on) {
    node(branch ? *branch : launched_on);
  });
}

}  // namespace cudasim
