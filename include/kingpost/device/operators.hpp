// The reduction operators of the device API, and how a user's become reducers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include "kingpost/array.hpp"
#include "kingpost/atom/reducer.hpp"

namespace kingpost::device {

template <Op Which>
struct BuiltIn {};

// They give the bits that the host's calls do.
using Sum = BuiltIn<Op::sum>;
using Avg = BuiltIn<Op::avg>;
using Prod = BuiltIn<Op::prod>;
using Min = BuiltIn<Op::min>;
using Max = BuiltIn<Op::max>;

}  // namespace kingpost::device

namespace kingpost::experimental {

// An operator of your own is a copyable object with `Value operator()(Value total, Value next)
// const`, such as a lambda. It is given the ranks in order. `Value` is float for floats of up to 32
// bits, and otherwise the element's type. Elements go eight bytes at a time, so at a buffer's
// ends it may also be called on zeros, whose results are dropped.

/// `op`, and then `Value function(Value)` on each result: in registers, before it is rounded and
/// stored. Any rank may apply it for all, so it must be the same on all.
template <class Operator, class Function>
struct Then {
  Operator op;
  Function function;
};

template <class Operator, class Function>
KINGPOST_INLINE Then<Operator, Function> then(Operator op, Function function) {
  return {op, function};
}

}  // namespace kingpost::experimental

namespace kingpost::detail {

/// Elements of other types are compared between ranks by their size alone.
template <class T>
inline constexpr DataType data_type_of = sizeof(T) == 2    ? DataType::bits16
                                         : sizeof(T) == 4  ? DataType::bits32
                                         : sizeof(T) == 8  ? DataType::bits64
                                         : sizeof(T) == 16 ? DataType::bits128
                                                           : DataType::bits8;
template <Element T>
inline constexpr DataType data_type_of<T> = DataTypeOf<T>::value;

template <class T>
concept Reducible = data_type_of<T> < DataType::bits8;

/// In the order of DataType.
using Formats = std::tuple<BFloat16, Float16, Native<float>, Native<double>, Float8E4M3, Float8E5M2,
                           Native<std::uint8_t>, Native<std::uint8_t>, Native<std::uint32_t>,
                           Native<std::uint32_t>, Native<std::uint64_t>, Native<std::uint64_t>>;

template <class T>
using FormatOf = std::tuple_element_t<static_cast<std::size_t>(data_type_of<T>), Formats>;

/// What a user's functions see of an element. Formats hold signed integers as unsigned ones.
template <class T>
using ValueOf = std::conditional_t<std::is_integral_v<T>, T, typename FormatOf<T>::Wide>;

template <class Combine, class Value>
concept Combines =
    requires(const Combine& function, Value value) { static_cast<Value>(function(value, value)); };

template <class Value, class Combine>
struct CustomOperator {
  static constexpr bool is_common = true;
  Reduction reduction;
  Combine function;

  template <class Wide>
  [[nodiscard]] KINGPOST_INLINE Wide combine(Wide total, Wide next) const {
    if constexpr (Combines<Combine, Value>) {
      total = static_cast<Wide>(function(static_cast<Value>(total), static_cast<Value>(next)));
    }
    return total;
  }

  template <class Wide>
  KINGPOST_INLINE static Wide finish(Wide total) {
    return total;
  }
};

template <class Value, class Inner, class Function>
struct FinishedOperator {
  static constexpr bool is_common = true;
  Reduction reduction;
  Inner inner;
  Function function;

  template <class Wide>
  [[nodiscard]] KINGPOST_INLINE Wide combine(Wide total, Wide next) const {
    return inner.combine(total, next);
  }

  template <class Wide>
  [[nodiscard]] KINGPOST_INLINE Wide finish(Wide total) const {
    constexpr bool fits = requires(Value value) { static_cast<Wide>(function(value)); };
    static_assert(fits, "kingpost: then(op, function) takes a function of one value");
    if constexpr (fits) {
      total = static_cast<Wide>(function(static_cast<Value>(inner.finish(total))));
    }
    return total;
  }
};

/// `bind(op, count)` is `op` over `count` contributions of type T, as a Reducer takes it.
template <class T>
struct Binder {
  template <Op Which>
  KINGPOST_INLINE static FixedOperator<Which> bind(device::BuiltIn<Which> /*op*/, int count) {
    return {make_reduction(Which, std::is_integral_v<T> && std::is_signed_v<T>, count)};
  }

  template <class Combine>
  KINGPOST_INLINE static CustomOperator<ValueOf<T>, Combine> bind(const Combine& function,
                                                                  int /*count*/) {
    constexpr bool fits = Combines<Combine, ValueOf<T>>;
    static_assert(
        fits,
        "kingpost: an operator is Sum(), Avg(), Prod(), Min(), Max() or a function of two values");
    return {{custom_op}, function};
  }

  template <class Operator, class Function>
  KINGPOST_INLINE static auto bind(const experimental::Then<Operator, Function>& then, int count) {
    auto inner = bind(then.op, count);
    return FinishedOperator<ValueOf<T>, decltype(inner), Function>{
        {custom_op}, inner, then.function};
  }
};

template <class T, class Operator>
KINGPOST_INLINE auto make_reducer(const Operator& op, int count) {
  static_assert(Reducible<T>,
                "kingpost: only floats and integers of 8, 32 or 64 bits can be reduced");
  // The stand-in keeps the compiler from burying that message.
  using Known = std::conditional_t<Reducible<T>, T, float>;
  auto bound = Binder<Known>::bind(op, count);
  return Reducer<FormatOf<Known>, decltype(bound)>(bound);
}

}  // namespace kingpost::detail
