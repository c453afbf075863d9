#include "machine/stream.h"

#include <algorithm>
#include <utility>

namespace cudasim {

void Graph::save(Span span) { saved.push_back({span, {span.begin(), span.end()}}); }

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
