// Loading and storing vectors of elements. The arithmetic on them is the compiler's own, which
// becomes SSE2 or NEON, or AVX2 inside a function that targets it.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace gpucomm::transports::host {

template <typename T, size_t kBytes>
using Vector [[gnu::vector_size(kBytes)]] = T;

// Vectors pass by reference, since by value their calling convention depends on the target.
struct AnyCpu {
  static constexpr size_t kBytes = 16;

  // Converts each lane if `V` holds a wider type than `T`.
  template <typename V, typename T>
  static void load(V& vector, const T* from) {
    if constexpr (sizeof(vector[0]) == sizeof(T)) {
      std::memcpy(&vector, from, sizeof(V));
    } else {
      for (size_t lane = 0; lane < sizeof(V) / sizeof(vector[0]); ++lane) {
        vector[lane] = from[lane];
      }
    }
  }

  template <typename V, typename T>
  static void store(const V& vector, T* to) {
    if constexpr (sizeof(vector[0]) == sizeof(T)) {
      std::memcpy(to, &vector, sizeof(V));
    } else {
      for (size_t lane = 0; lane < sizeof(V) / sizeof(vector[0]); ++lane) {
        to[lane] = vector[lane];
      }
    }
  }

  // A store that need not stay in the cache, and so need not read the memory that it replaces.
  // `to` is aligned, and `fence` must follow before another thread or a GPU reads it.
  template <typename V, typename T>
  static void stream(const V& vector, T* to) {
    store(vector, to);
  }
  static void fence() {}
};

#ifdef __x86_64__
#define GPUCOMM_AVX2 gnu::target("avx2,f16c")

struct Avx2 {
  static constexpr size_t kBytes = 32;
  using Floats = Vector<float, kBytes>;

  template <typename V, typename T>
  [[GPUCOMM_AVX2]] static void load(V& vector, const T* from) {
    const auto* halves = reinterpret_cast<const __m128i*>(from);
    if constexpr (std::is_same_v<T, c10::Half>) {
      vector = _mm256_cvtph_ps(_mm_loadu_si128(halves));
    } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
      vector = V(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(halves)), 16));
    } else {
      vector = V(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
    }
  }

  template <typename V, typename T>
  [[GPUCOMM_AVX2]] static void store(const V& vector, T* to) {
    if constexpr (sizeof(vector[0]) == sizeof(T)) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), __m256i(vector));
    } else {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to), rounded<T>(vector));
    }
  }

  template <typename V, typename T>
  [[GPUCOMM_AVX2]] static void stream(const V& vector, T* to) {
    if constexpr (sizeof(vector[0]) == sizeof(T)) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(vector));
    } else {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to), rounded<T>(vector));
    }
  }
  static void fence() { _mm_sfence(); }

 private:
  // To the nearest 16-bit float, with ties to even.
  template <typename T>
  [[GPUCOMM_AVX2]] static __m128i rounded(const Floats& floats) {
    if constexpr (std::is_same_v<T, c10::Half>) {
      return _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT);
    } else {
      constexpr uint32_t kNan = 0x7FC0;
      const auto bits = Vector<uint32_t, kBytes>(floats);
      const auto top = __m256i(floats != floats ? kNan : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
      return _mm_packus_epi32(_mm256_castsi256_si128(top), _mm256_extracti128_si256(top, 1));
    }
  }
};
#endif

}  // namespace gpucomm::transports::host
