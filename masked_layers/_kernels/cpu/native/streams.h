// Reading and writing one vector of a tensor of any dtype and stride.
#pragma once

#include "simd.h"

namespace ml {

enum class Dtype : uint8_t {
  kFloat32,
  kFloat64,
  kBFloat16,
  kFloat16,
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kAbsent,
};

// The first five are contiguous, and match Dtype.
enum class Access : uint8_t {
  kFloat32,
  kFloat64,
  kBFloat16,
  kFloat16,
  kBool,
  kOneFloat32,
  kOneFloat64,
  kOther,
};

// How the lanes of a vector lie in memory.
struct Stream {
  int64_t step;  // in bytes
  Dtype dtype;
  Access access;

  static Stream of(Dtype dtype, int64_t step) {
    constexpr int64_t kSizes[] = {4, 8, 2, 2, 1};
    Access access = Access::kOther;
    if (dtype <= Dtype::kBool && step == kSizes[static_cast<int>(dtype)]) {
      access = static_cast<Access>(dtype);
    } else if (step == 0 && dtype <= Dtype::kFloat64) {
      access = dtype == Dtype::kFloat32 ? Access::kOneFloat32 : Access::kOneFloat64;
    }
    return {step, dtype, access};
  }
};

template <class Stored, class Lane>
ML_INLINE void gather_into(Lane* lanes, const char* at, int64_t step, int count) {
  if (step == 0) {
    const auto value = static_cast<Lane>(read<Stored>(at));
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = value;
  } else if (step == sizeof(Stored) && count == kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      lanes[lane] = static_cast<Lane>(read<Stored>(at + lane * sizeof(Stored)));
    }
  } else {
    for (int lane = 0; lane < count; ++lane) {
      lanes[lane] = static_cast<Lane>(read<Stored>(at + lane * step));
    }
  }
}

template <class Stored, class V>
ML_INLINE V gather_as(const char* at, int64_t step, int count) {
  typename V::Scalar lanes[kLanes] = {};
  gather_into<Stored>(lanes, at, step, count);
  return read<V>(lanes);
}

// The general case of `load`. It stands apart to keep the kernels' loops short.
template <class V>
ML_LOOP [[gnu::pure]] V gather(const char* at, int64_t step, Dtype dtype, int count) {
  switch (dtype) {
    case Dtype::kFloat32: return gather_as<float, V>(at, step, count);
    case Dtype::kFloat64: return gather_as<double, V>(at, step, count);
    case Dtype::kBool: return min(gather_as<uint8_t, V>(at, step, count), V(1));
    case Dtype::kUInt8: return gather_as<uint8_t, V>(at, step, count);
    case Dtype::kInt8: return gather_as<int8_t, V>(at, step, count);
    case Dtype::kInt16: return gather_as<int16_t, V>(at, step, count);
    case Dtype::kInt32: return gather_as<int32_t, V>(at, step, count);
    case Dtype::kInt64: return gather_as<int64_t, V>(at, step, count);
    default:
      uint16_t lanes[kLanes] = {};
      gather_into<uint16_t>(lanes, at, step, count);
      const auto bits = read<Bits16>(lanes);
      return convert<V>(dtype == Dtype::kFloat16 ? from_float16(bits) : from_bfloat16(bits));
  }
}

// Lanes beyond the span are 0, or copies of a value that is broadcast.
template <class V>
ML_INLINE V load(const char* at, Stream stream, Span span) {
  const Access access = stream.access;
  if constexpr (kIsDouble<V>) {
    if (ML_LIKELY(access == Access::kFloat64)) return load_doubles(at, span);
    if (access == Access::kOneFloat64) return read<double>(at);
  } else {
    if (ML_LIKELY(access == Access::kFloat32)) return load_floats(at, span);
    if (access == Access::kOneFloat32) return read<float>(at);
    if (access == Access::kBFloat16) return from_bfloat16(load_halves(at, span));
    if (ML_LIKELY(access == Access::kFloat16)) return from_float16(load_halves(at, span));
  }
  return gather<V>(at, stream.step, stream.dtype, span.count);
}

template <class Whole>
ML_INLINE void scatter_lanes(char* at, int64_t step, int count, Whole whole) {
  constexpr size_t kSize = sizeof(Whole) / kLanes;
  for (int lane = 0; lane < (step == 0 ? 1 : count); ++lane) {
    std::memcpy(at + lane * step, reinterpret_cast<const char*>(&whole) + lane * kSize, kSize);
  }
}

// The general case of `put`, for floating dtypes and int64.
template <class V>
ML_LOOP void scatter(char* at, int64_t step, Dtype dtype, int count, V value) {
  const auto floats = convert<Floats>(value);
  switch (dtype) {
    case Dtype::kFloat32: scatter_lanes(at, step, count, floats); break;
    case Dtype::kFloat64: scatter_lanes(at, step, count, widen(value)); break;
    case Dtype::kBFloat16: scatter_lanes(at, step, count, to_bfloat16(floats)); break;
    case Dtype::kFloat16: scatter_lanes(at, step, count, to_float16(floats)); break;
    default:
      const Doubles wide = widen(value);
      for (int lane = 0; lane < (step == 0 ? 1 : count); ++lane) {
        const auto whole =
            static_cast<int64_t>(lane < kHalfLanes ? wide.low[lane] : wide.high[lane - kHalfLanes]);
        std::memcpy(at + lane * step, &whole, sizeof whole);
      }
  }
}

template <class V>
ML_INLINE void put(char* at, Stream stream, Span span, V value) {
  const Access access = stream.access;
  if (ML_LIKELY(access == (kIsDouble<V> ? Access::kFloat64 : Access::kFloat32))) {
    return store(at, span, value);
  }
  if constexpr (!kIsDouble<V>) {
    if (access == Access::kBFloat16) return store(at, span, to_bfloat16(value));
    if (ML_LIKELY(access == Access::kFloat16)) return store(at, span, to_float16(value));
  }
  scatter(at, stream.step, stream.dtype, span.count, value);
}

}  // namespace ml
