#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace gpucomm {

// The autocast and autograd layers have no business with a buffer's plumbing.
class BelowAutograd {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset};
};

}  // namespace gpucomm
