// Finding and replacing the tensors in the arguments and the result of a module's `forward`.
#pragma once

#include <ATen/core/ivalue.h>
#include <gpucomm/primitives.h>

#include <functional>
#include <string>
#include <tuple>
#include <type_traits>

namespace gpucomm {

/// Marks an argument that has nothing to do with the batch. Each replica gets all of the tensor.
struct Whole {
  at::Tensor tensor;
};

namespace detail {

using Replace = std::function<at::Tensor(const at::Tensor& tensor, bool is_whole)>;

// A copy of the value's tuples, lists, dictionaries and objects, with each tensor replaced.
c10::IValue replace_in_ivalue(const c10::IValue& value, const Replace& replace);

template <typename T, template <typename...> typename Template>
inline constexpr bool kIsA = false;
template <template <typename...> typename Template, typename... Ts>
inline constexpr bool kIsA<Template<Ts...>, Template> = true;

// Visits the tensors in a fixed order. A plain value is allowed only among the arguments.
template <bool kIsArgument, typename T>
auto replace_tensors(const T& value, const Replace& replace) {
  const auto inside = [&](const auto& item) { return replace_tensors<kIsArgument>(item, replace); };
  if constexpr (std::is_same_v<T, at::Tensor>) {
    return replace(value, false);
  } else if constexpr (std::is_same_v<T, Whole> && kIsArgument) {
    return replace(value.tensor, true);
  } else if constexpr (std::is_same_v<T, c10::IValue>) {
    return replace_in_ivalue(value, replace);
  } else if constexpr (kIsA<T, std::tuple> || kIsA<T, std::pair>) {
    return std::apply(
        [&](const auto&... items) {
          // Braces evaluate from left to right.
          if constexpr (kIsA<T, std::pair>) {
            return std::pair<decltype(inside(items))...>{inside(items)...};
          } else {
            return std::tuple<decltype(inside(items))...>{inside(items)...};
          }
        },
        value);
  } else if constexpr (kIsA<T, std::optional>) {
    return value ? std::optional<decltype(inside(*value))>(inside(*value)) : std::nullopt;
  } else if constexpr (kIsA<T, std::vector>) {
    std::vector<decltype(inside(value[0]))> items;
    for (const auto& item : value) {
      items.push_back(inside(item));
    }
    return items;
  } else {
    static_assert(kIsArgument && (std::is_scalar_v<T> || std::is_convertible_v<T, std::string> ||
                                  std::is_same_v<T, std::nullopt_t>),
                  "gpucomm::DataParallel takes and returns tensors, and tuples, pairs, vectors and "
                  "optionals of them. Arguments may also be numbers, enums and strings");
    return value;
  }
}

}  // namespace detail
}  // namespace gpucomm
