// What NVRTC gives a program, in terms of g++ and runtime.cpp. It includes nothing, to stay quick.

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static __thread  // the thread-local segment is one that the runtime can find
#define STANDIN static inline __attribute__((no_sanitize("thread", "undefined")))

typedef unsigned long size_t;
struct uint3 { unsigned x, y, z; };
struct __align__(8) int2 { int x, y; };
struct __align__(16) int4 { int x, y, z, w; };
struct __align__(8) uint2 { unsigned x, y; };
struct __align__(16) uint4 { unsigned x, y, z, w; };
struct __align__(8) float2 { float x, y; };
struct float3 { float x, y, z; };
struct __align__(16) float4 { float x, y, z, w; };
struct __align__(16) double2 { double x, y; };
STANDIN float2 make_float2(float x, float y) { return {x, y}; }
STANDIN float3 make_float3(float x, float y, float z) { return {x, y, z}; }
STANDIN float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

enum StandinExchange { standin_index, standin_down, standin_up, standin_xor, standin_ballot };

extern "C" {
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
void standin_atomic(const void *address, size_t size);
void standin_yield();
[[noreturn]] void standin_trap();
int standin_barrier(int line, int vote);
unsigned long long standin_exchange(
    StandinExchange how, unsigned mask, unsigned long long value, int lane, int width);
}
const int warpSize = 32;

// Barriers and warps

#define __syncthreads() ((void)standin_barrier(__LINE__, 0))
#define __syncthreads_count(vote) standin_barrier(__LINE__, !!(vote))
#define __syncthreads_or(vote) (standin_barrier(__LINE__, !!(vote)) != 0)
#define __syncthreads_and(vote) (standin_barrier(__LINE__, !(vote)) == 0)
#define __trap standin_trap
STANDIN void __threadfence() {}
STANDIN void __threadfence_block() {}
STANDIN unsigned __ballot_sync(unsigned mask, int vote) {
    return standin_exchange(standin_ballot, mask, vote != 0, 0, 32);
}
STANDIN int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
STANDIN int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
STANDIN void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, 0); }

#define STANDIN_SHUFFLE(name, how, T) \
    STANDIN T name(unsigned mask, T value, int lane, int width = 32) { \
        union { unsigned long long bits; T value; } cell = {0}; \
        cell.value = value; \
        cell.bits = standin_exchange(how, mask, cell.bits, lane, width); \
        return cell.value; \
    }
#define STANDIN_SHUFFLES(T) \
    STANDIN_SHUFFLE(__shfl_sync, standin_index, T) \
    STANDIN_SHUFFLE(__shfl_down_sync, standin_down, T) \
    STANDIN_SHUFFLE(__shfl_up_sync, standin_up, T) \
    STANDIN_SHUFFLE(__shfl_xor_sync, standin_xor, T)
STANDIN_SHUFFLES(int) STANDIN_SHUFFLES(unsigned) STANDIN_SHUFFLES(float) STANDIN_SHUFFLES(double)
STANDIN_SHUFFLES(long long) STANDIN_SHUFFLES(unsigned long long)

// Atomics, for just the types that CUDA has them for

#define STANDIN_ATOMIC(name, T, result) \
    STANDIN T name(T *address, T value) { \
        standin_atomic(address, sizeof(T)); \
        T old = *address; \
        *address = result; \
        return old; \
    }
#define STANDIN_ORDERED(T) \
    STANDIN_ATOMIC(atomicMin, T, value < old ? value : old) \
    STANDIN_ATOMIC(atomicMax, T, value > old ? value : old) \
    STANDIN_ATOMIC(atomicAnd, T, old & value) \
    STANDIN_ATOMIC(atomicOr, T, old | value) \
    STANDIN_ATOMIC(atomicXor, T, old ^ value)
#define STANDIN_SWAP(T) \
    STANDIN T atomicCAS(T *address, T expected, T value) { \
        standin_yield(); /* so that retries happen */ \
        standin_atomic(address, sizeof(T)); \
        T old = *address; \
        if (old == expected) *address = value; \
        return old; \
    }
STANDIN_ORDERED(int) STANDIN_ORDERED(unsigned)
STANDIN_ORDERED(long long) STANDIN_ORDERED(unsigned long long)
STANDIN_SWAP(int) STANDIN_SWAP(unsigned)
STANDIN_SWAP(unsigned short) STANDIN_SWAP(unsigned long long)
STANDIN float standin_flush(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? x * 0 : x; }
STANDIN_ATOMIC(atomicAdd, int, (unsigned)old + value)
STANDIN_ATOMIC(atomicAdd, unsigned, old + value)
STANDIN_ATOMIC(atomicAdd, unsigned long long, old + value)
// The hardware flushes subnormal numbers in this one, whatever the compiler was told.
STANDIN_ATOMIC(atomicAdd, float, standin_flush(standin_flush(old) + standin_flush(value)))
STANDIN_ATOMIC(atomicAdd, double, old + value)
STANDIN_ATOMIC(atomicSub, int, (unsigned)old - value)
STANDIN_ATOMIC(atomicSub, unsigned, old - value)
STANDIN_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
STANDIN_ATOMIC(atomicExch, int, value)
STANDIN_ATOMIC(atomicExch, unsigned, value)
STANDIN_ATOMIC(atomicExch, unsigned long long, value)
STANDIN_ATOMIC(atomicExch, float, value)

// Bits

template <class T> static inline T __ldg(const T *address) { return *address; }
template <class T> static inline T __ldcg(const T *address) { return *address; }
#define STANDIN_BITS(name, From, To) STANDIN To name(From x) { return __builtin_bit_cast(To, x); }
STANDIN_BITS(__float_as_int, float, int) STANDIN_BITS(__int_as_float, int, float)
STANDIN_BITS(__float_as_uint, float, unsigned) STANDIN_BITS(__uint_as_float, unsigned, float)
STANDIN_BITS(__double_as_longlong, double, long long)
STANDIN_BITS(__longlong_as_double, long long, double)
STANDIN unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
STANDIN int __popc(unsigned x) { return __builtin_popcount(x); }
STANDIN int __ffs(int x) { return __builtin_ffs(x); }
STANDIN int __clz(int x) { return x ? __builtin_clz(x) : 32; }

// Mathematics

#define STANDIN_UNARY(name) \
    extern "C" { double name(double) noexcept; float name##f(float) noexcept; } \
    STANDIN float name(float x) { return name##f(x); }
#define STANDIN_BINARY(name) \
    extern "C" { double name(double, double) noexcept; float name##f(float, float) noexcept; } \
    STANDIN float name(float x, float y) { return name##f(x, y); }
STANDIN_UNARY(sqrt) STANDIN_UNARY(cbrt) STANDIN_UNARY(fabs) STANDIN_UNARY(erf)
STANDIN_UNARY(floor) STANDIN_UNARY(ceil) STANDIN_UNARY(trunc) STANDIN_UNARY(rint)
STANDIN_UNARY(round) STANDIN_UNARY(nearbyint)
STANDIN_UNARY(exp) STANDIN_UNARY(exp2) STANDIN_UNARY(expm1)
STANDIN_UNARY(log) STANDIN_UNARY(log2) STANDIN_UNARY(log10) STANDIN_UNARY(log1p)
STANDIN_UNARY(sin) STANDIN_UNARY(cos) STANDIN_UNARY(tan)
STANDIN_UNARY(asin) STANDIN_UNARY(acos) STANDIN_UNARY(atan)
STANDIN_UNARY(sinh) STANDIN_UNARY(cosh) STANDIN_UNARY(tanh)
STANDIN_UNARY(asinh) STANDIN_UNARY(acosh) STANDIN_UNARY(atanh)
STANDIN_BINARY(pow) STANDIN_BINARY(atan2) STANDIN_BINARY(fmod) STANDIN_BINARY(hypot)
STANDIN_BINARY(fmin) STANDIN_BINARY(fmax) STANDIN_BINARY(copysign)
extern "C" { double fma(double, double, double) noexcept; float fmaf(float, float, float) noexcept; }
STANDIN float rsqrtf(float x) { return 1 / sqrtf(x); }
STANDIN double rsqrt(double x) { return 1 / sqrt(x); }

#define STANDIN_FLOATS(T, letter) \
    STANDIN bool isnan(T x) { return x != x; } \
    STANDIN bool isinf(T x) { return __builtin_isinf(x); } \
    STANDIN bool isfinite(T x) { return __builtin_isfinite(x); } \
    STANDIN bool signbit(T x) { return __builtin_signbit(x); } \
    STANDIN T abs(T x) { return fabs(x); } \
    STANDIN T min(T a, T b) { return fmin(a, b); } \
    STANDIN T max(T a, T b) { return fmax(a, b); } \
    STANDIN T __##letter##add_rn(T a, T b) { return a + b; } \
    STANDIN T __##letter##sub_rn(T a, T b) { return a - b; } \
    STANDIN T __##letter##mul_rn(T a, T b) { return a * b; } \
    STANDIN T __##letter##div_rn(T a, T b) { return a / b; }
STANDIN_FLOATS(float, f) STANDIN_FLOATS(double, d)
#define STANDIN_INTEGERS(T) \
    STANDIN T min(T a, T b) { return a < b ? a : b; } \
    STANDIN T max(T a, T b) { return a > b ? a : b; }
STANDIN_INTEGERS(int) STANDIN_INTEGERS(unsigned)
STANDIN_INTEGERS(long long) STANDIN_INTEGERS(unsigned long long)
static inline int abs(int x) { return x < 0 ? -x : x; }
static inline long long abs(long long x) { return x < 0 ? -x : x; }

// A kernel's signature, as the compiler understood it, and a call from an array of arguments

namespace standin {
struct Parameter { int kind, size, pointee_kind, pointee_size; };  // the kinds are NumPy's letters
template <class T> constexpr int kind = 'V';
template <class T> constexpr int kind<const T> = kind<T>;
template <class T> constexpr int kind<T *> = 'P';
#define STANDIN_KIND(T, letter) template <> constexpr int kind<T> = letter;
#define STANDIN_KINDS(T) STANDIN_KIND(signed T, 'i') STANDIN_KIND(unsigned T, 'u')
STANDIN_KINDS(char) STANDIN_KINDS(short) STANDIN_KINDS(int) STANDIN_KINDS(long)
STANDIN_KINDS(long long) STANDIN_KIND(bool, 'b') STANDIN_KIND(float, 'f') STANDIN_KIND(double, 'f')
template <class T> constexpr Parameter parameter = {kind<T>, sizeof(T), 0, 0};
template <class T> constexpr Parameter parameter<T *> = {'P', 8, kind<T>, sizeof(T)};

template <class... T> STANDIN const Parameter *signature(void (*)(T...)) {
    static const Parameter all[] = {parameter<T>..., {}};
    return all;
}
template <class... T> struct Call {
    __attribute__((no_sanitize("thread"))) Call(void (*kernel)(T...), T... all) { kernel(all...); }
};
template <class... T> STANDIN void call(void (*kernel)(T...), void **arguments) {
    Call<T...>{kernel, *(T *)*arguments++...};  // braces evaluate from left to right
}
static __thread char anchor;
}

extern "C" void *standin_anchor() { return &standin::anchor; }
#define STANDIN_KERNEL(name) \
    extern "C" const void *standin_signature_##name() { return standin::signature(name); } \
    extern "C" void standin_call_##name(void **arguments) { standin::call(name, arguments); }
