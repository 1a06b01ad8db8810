// All that differs between a CPU and a GPU, for the protocol. A file that nvcc compiles gets the
// GPU's half, any other the CPU's.
//
// "Shared" accesses are seen by other ranks and by the host, so on a GPU they have system scope.
// "Local" ones are seen by this rank's threads alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace kingpost::detail {

/// Two aligned 8-byte words. Each arrives whole, but the two may arrive apart.
struct alignas(16) WordPair {
  std::uint64_t low;
  std::uint64_t high;
};

/// For the host, which plans a GPU's grids.
inline constexpr int gpu_warp_width = 32;

}  // namespace kingpost::detail

#ifdef __CUDACC__

#define KINGPOST_INLINE __device__ __forceinline__
#define KINGPOST_ANYWHERE __host__ __device__
#define KINGPOST_COLD __device__ __noinline__ inline
#define KINGPOST_UNROLL _Pragma("unroll")
#define KINGPOST_NO_UNROLL _Pragma("unroll 1")

namespace kingpost::detail {
inline namespace gpu_platform {

/// The threads that run in step and should touch neighbouring addresses.
inline constexpr int warp_width = gpu_warp_width;

KINGPOST_INLINE std::uint64_t load_relaxed(const std::uint64_t* shared) {
  std::uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(shared) : "memory");
  return value;
}

KINGPOST_INLINE std::uint64_t load_acquire(const std::uint64_t* shared) {
  std::uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(shared) : "memory");
  return value;
}

KINGPOST_INLINE void store_relaxed(std::uint64_t* shared, std::uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(shared), "l"(value) : "memory");
}

KINGPOST_INLINE void store_release(std::uint64_t* shared, std::uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(shared), "l"(value) : "memory");
}

/// A flag that follows only loads whose values were used before the team's last barrier. Those
/// have been performed, so the flag need not wait for the team's stores to drain.
KINGPOST_INLINE void store_after_loads(std::uint64_t* shared, std::uint64_t value) {
  store_relaxed(shared, value);
}

/// Pairs carry their own flags. What else they order was finished by an earlier kernel.
KINGPOST_INLINE WordPair load_pair(const WordPair* shared) {
  WordPair pair;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(pair.low), "=l"(pair.high)
               : "l"(shared)
               : "memory");
  return pair;
}

KINGPOST_INLINE void store_pair(WordPair* shared, WordPair pair) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(shared), "l"(pair.low),
               "l"(pair.high)
               : "memory");
}

/// Without a branch, which would hold up the instructions after it.
KINGPOST_INLINE void store_pair_if(bool wanted, WordPair* shared, WordPair pair) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %3, 0; @p st.relaxed.sys.global.v2.u64 [%0], {%1, %2}; }" ::
          "l"(shared),
      "l"(pair.low), "l"(pair.high), "r"(static_cast<int>(wanted))
      : "memory");
}

/// Orders this thread's earlier accesses before its later ones, for every observer.
KINGPOST_INLINE void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
/// The same for this device's threads.
KINGPOST_INLINE void fence_locally() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Relaxed read-modify-writes of local words. They return the old value.
KINGPOST_INLINE std::uint64_t fetch_or(std::uint64_t* local, std::uint64_t bits) {
  return atomicOr(reinterpret_cast<unsigned long long*>(local), bits);
}
/// Gives 0 if not `wanted`.
KINGPOST_INLINE std::uint64_t fetch_or_if(bool wanted, std::uint64_t* local, std::uint64_t bits) {
  std::uint64_t old = 0;
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %3, 0; @p atom.relaxed.gpu.global.or.b64 %0, [%1], %2; }"
      : "+l"(old)
      : "l"(local), "l"(bits), "r"(static_cast<int>(wanted))
      : "memory");
  return old;
}
KINGPOST_INLINE std::uint64_t fetch_add(std::uint64_t* local, std::uint64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(local), value);
}
KINGPOST_INLINE std::uint64_t fetch_max(std::uint64_t* local, std::uint64_t value) {
  return atomicMax(reinterpret_cast<unsigned long long*>(local), value);
}

/// Eight aligned bytes of a user's buffer.
KINGPOST_INLINE std::uint64_t load_word(const std::byte* address) {
  return __ldcg(reinterpret_cast<const unsigned long long*>(address));
}
KINGPOST_INLINE void store_word(std::byte* address, std::uint64_t value) {
  asm volatile("st.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

/// At any alignment, with the widest stores that it allows.
KINGPOST_INLINE void store_word_anywhere(std::byte* address, std::uint64_t value) {
  const auto piece = [&]<class Piece>(Piece /*width*/, int offset) {
    *reinterpret_cast<Piece*>(address + offset) = static_cast<Piece>(value >> 8 * offset);
  };
  const std::uint32_t shift = reinterpret_cast<std::uintptr_t>(address) % 8;
  if (shift == 0) {
    store_word(address, value);
  } else if (shift == 4) {
    piece(std::uint32_t{}, 0);
    piece(std::uint32_t{}, 4);
  } else if (shift % 2 == 0) {
    piece(std::uint16_t{}, 0);
    piece(std::uint32_t{}, 2);
    piece(std::uint16_t{}, 6);
  } else {
    piece(std::uint8_t{}, 0);
    piece(std::uint16_t{}, shift % 4 == 1 ? 1 : 5);
    piece(std::uint32_t{}, shift % 4 == 1 ? 3 : 1);
    piece(std::uint8_t{}, 7);
  }
}

/// A hint that brings memory into the L2 cache, where writes land too. So it may come before the
/// previous kernel has ended.
KINGPOST_INLINE void prefetch([[maybe_unused]] const std::byte* address,
                              [[maybe_unused]] std::uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  const std::uint32_t head = -reinterpret_cast<std::uintptr_t>(address) % 16;
  if (bytes < head + 16) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address + head),
               "r"((bytes - head) / 16 * 16));
#endif
}

/// An aligned value in any kind of memory.
template <class Value>
KINGPOST_INLINE Value load_value(const std::byte* address) {
  return *reinterpret_cast<const Value*>(address);
}
template <class Value>
KINGPOST_INLINE void store_value(std::byte* address, Value value) {
  *reinterpret_cast<Value*>(address) = value;
}

/// Makes the compiler compute `value` here, in the shadow of a wait, and not where it is used.
KINGPOST_INLINE void compute_now(std::uint32_t& value) { asm volatile("" : "+r"(value)); }
KINGPOST_INLINE void compute_now(int& value) { asm volatile("" : "+r"(value)); }
template <class T>
KINGPOST_INLINE void compute_now(T*& value) {
  asm volatile("" : "+l"(value));
}

/// For cold functions. A register that one of them uses is lost to every loop that may call it.
template <class... Values>
KINGPOST_INLINE void keep_on_stack(Values&... values) {
  ([](void* address) { asm volatile("" ::"l"(address) : "memory"); }(&values), ...);
}

KINGPOST_INLINE std::uint64_t clock_ns() {
  std::uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// Follows a wait's failed poll number `polls`. Returns whether it is time to look at the clock.
KINGPOST_INLINE bool pause(std::uint32_t polls) { return polls % 2048 == 0; }

/// Gives the processor away during a wait that has lasted `waited_ns`.
KINGPOST_INLINE void rest(std::uint64_t /*waited_ns*/) { __nanosleep(256); }

/// Runs a host callback, where there can be one.
KINGPOST_INLINE void call_host(void (* /*callback*/)(void*), void* /*argument*/) {}

/// The index of the lowest bit that is set.
KINGPOST_INLINE std::uint32_t lowest_bit(std::uint32_t bits) {
  return __clz(static_cast<int>(__brev(bits)));
}

KINGPOST_INLINE std::uint32_t count_bits(std::uint32_t bits) { return __popc(bits); }

/// Each hexadecimal digit of `choice` picks one of the eight bytes, of which `first` has 0 to 3.
KINGPOST_INLINE std::uint32_t pick_bytes(std::uint32_t first, std::uint32_t second,
                                         std::uint32_t choice) {
  return __byte_perm(first, second, choice);
}

KINGPOST_INLINE bool all_in_warp(bool vote) { return __all_sync(~0U, vote ? 1 : 0) != 0; }

/// For a whole warp: what the lane before this one offers. The first gets the last's.
KINGPOST_INLINE std::uint64_t from_previous_lane(std::uint64_t offered, std::uint32_t lane) {
  return __shfl_sync(~0U, offered, static_cast<int>(lane) - 1);
}

/// Lets the stream's next kernel become resident. That kernel still waits for this one to end.
KINGPOST_INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until the stream's previous kernel has ended and its writes are visible.
KINGPOST_INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// A GPU has no rounding or flush mode.
struct [[maybe_unused]] DefaultArithmetic {};

// Arithmetic that no compiler flag can fuse, approximate or flush to zero.
KINGPOST_INLINE float exact_add(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
KINGPOST_INLINE float exact_multiply(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
KINGPOST_COLD float exact_divide(float a, float b) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
KINGPOST_INLINE float exact_square_root(float a) {
  asm("sqrt.rn.f32 %0, %0;" : "+f"(a));
  return a;
}
KINGPOST_INLINE double exact_add(double a, double b) { return __dadd_rn(a, b); }
KINGPOST_INLINE double exact_multiply(double a, double b) { return __dmul_rn(a, b); }
KINGPOST_COLD double exact_divide(double a, double b) { return __ddiv_rn(a, b); }

}  // namespace gpu_platform
}  // namespace kingpost::detail

#else

#include <sched.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <cfenv>
#include <chrono>
#include <cmath>
#include <thread>

#define KINGPOST_INLINE inline
#define KINGPOST_ANYWHERE
#define KINGPOST_COLD [[gnu::noinline]] inline
#define KINGPOST_UNROLL
#define KINGPOST_NO_UNROLL

namespace kingpost::detail {
inline namespace cpu_platform {

// A CPU has no kernel boundary to order one call before the next, so every store here releases
// and every load acquires. That costs nothing on x86, and makes fence() needless.

inline constexpr int warp_width = 1;

inline std::uint64_t load_acquire(const std::uint64_t* shared) {
  return __atomic_load_n(shared, __ATOMIC_ACQUIRE);
}
inline void store_release(std::uint64_t* shared, std::uint64_t value) {
  __atomic_store_n(shared, value, __ATOMIC_RELEASE);
}
inline std::uint64_t load_relaxed(const std::uint64_t* shared) { return load_acquire(shared); }
inline void store_relaxed(std::uint64_t* shared, std::uint64_t value) {
  store_release(shared, value);
}
inline void store_after_loads(std::uint64_t* shared, std::uint64_t value) {
  store_release(shared, value);
}

inline WordPair load_pair(const WordPair* shared) {
  return {load_acquire(&shared->low), load_acquire(&shared->high)};
}
inline void store_pair(WordPair* shared, WordPair pair) {
  store_release(&shared->low, pair.low);
  store_release(&shared->high, pair.high);
}

inline void store_pair_if(bool wanted, WordPair* shared, WordPair pair) {
  if (wanted) store_pair(shared, pair);
}

inline void fence() {}
inline void fence_locally() {}

inline std::uint64_t fetch_or(std::uint64_t* local, std::uint64_t bits) {
  return __atomic_fetch_or(local, bits, __ATOMIC_ACQ_REL);
}
inline std::uint64_t fetch_or_if(bool wanted, std::uint64_t* local, std::uint64_t bits) {
  return wanted ? fetch_or(local, bits) : 0;
}
inline std::uint64_t fetch_add(std::uint64_t* local, std::uint64_t value) {
  return __atomic_fetch_add(local, value, __ATOMIC_ACQ_REL);
}
inline std::uint64_t fetch_max(std::uint64_t* local, std::uint64_t value) {
  std::uint64_t old = load_acquire(local);
  while (old < value && !__atomic_compare_exchange_n(local, &old, value, true, __ATOMIC_ACQ_REL,
                                                     __ATOMIC_ACQUIRE)) {
  }
  return old;
}

template <class Value>
Value load_value(const std::byte* address) {
  Value value = {};
  std::memcpy(&value, address, sizeof value);
  return value;
}
template <class Value>
void store_value(std::byte* address, Value value) {
  std::memcpy(address, &value, sizeof value);
}
inline std::uint64_t load_word(const std::byte* address) {
  return load_value<std::uint64_t>(address);
}
inline void store_word(std::byte* address, std::uint64_t value) { store_value(address, value); }
inline void store_word_anywhere(std::byte* address, std::uint64_t value) {
  store_word(address, value);
}

inline void prefetch(const std::byte* /*address*/, std::uint32_t /*bytes*/) {}

template <class T>
void compute_now(T& /*value*/) {}
template <class... Values>
void keep_on_stack(Values&... /*values*/) {}

inline std::uint64_t clock_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// Spins for a few microseconds and then yields, so that ranks can outnumber cores.
inline bool pause(std::uint32_t polls) {
  if (polls < 64) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
    return false;
  }
  sched_yield();
  return polls % 8 == 0;
}

/// Sleeps for a small fraction of the time waited so far, and a millisecond at most.
inline void rest(std::uint64_t waited_ns) {
  const std::uint64_t nap_ns = waited_ns / 32;
  std::this_thread::sleep_for(std::chrono::nanoseconds(nap_ns < 1'000'000 ? nap_ns : 1'000'000));
}

inline void call_host(void (*callback)(void*), void* argument) {
  if (callback != nullptr) callback(argument);
}

inline std::uint32_t lowest_bit(std::uint32_t bits) { return __builtin_ctz(bits); }
inline std::uint32_t count_bits(std::uint32_t bits) { return __builtin_popcount(bits); }

inline std::uint32_t pick_bytes(std::uint32_t first, std::uint32_t second, std::uint32_t choice) {
  const std::uint64_t both = std::uint64_t{second} << 32 | first;
  const auto byte = [&](int place) {
    return static_cast<std::uint32_t>(both >> (choice >> 4 * place & 7) * 8 & 0xff) << 8 * place;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

inline bool all_in_warp(bool vote) { return vote; }
inline std::uint64_t from_previous_lane(std::uint64_t offered, std::uint32_t /*lane*/) {
  return offered;
}
inline void admit_next_kernel() {}
inline void await_previous_kernel() {}

/// Rounds to nearest, keeps subnormals and traps on nothing, whatever the caller has set.
class DefaultArithmetic {
 public:
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  DefaultArithmetic(DefaultArithmetic&&) = delete;
  DefaultArithmetic& operator=(DefaultArithmetic&&) = delete;

#ifdef __x86_64__
  // A tenth of the cost of <cfenv>, which also saves the x87 unit's state.
  DefaultArithmetic() { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultArithmetic() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#else
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_ = {};
#endif
};

/// Hides a value from an optimiser that has been allowed to reorder arithmetic.
template <class Real>
Real sealed(Real value) {
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__)
  const volatile Real hidden = value;
  return hidden;
#else
  return value;
#endif
}

// They are exact while a DefaultArithmetic is alive.
template <class Real>
Real exact_add(Real a, Real b) {
  return sealed(sealed(a) + sealed(b));
}
template <class Real>
Real exact_multiply(Real a, Real b) {
  return sealed(sealed(a) * sealed(b));
}
template <class Real>
Real exact_divide(Real a, Real b) {
  return sealed(sealed(a) / sealed(b));
}
inline float exact_square_root(float a) { return std::sqrt(a); }

}  // namespace cpu_platform
}  // namespace kingpost::detail

#endif
