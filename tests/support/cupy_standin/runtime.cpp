// Runs a launch: blocks in a scrambled order, each block's threads as fibers.
//
// Kernels are compiled with GCC's sanitizers, but not linked with their libraries. The hooks at the
// end of this file stand in for those, so every access and much undefined behaviour comes here.

#include <link.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <numeric>

struct uint3 { unsigned x, y, z; };
extern "C" { uint3 threadIdx, blockIdx, blockDim, gridDim; }

namespace {

constexpr size_t STACK = 1 << 20;
constexpr unsigned char POISON = 0x7B;  // huge, as an integer or as a float
enum State { READY, AT_BARRIER, AT_EXCHANGE, DONE };
enum Exchange { INDEX, DOWN, UP, XOR, BALLOT };

struct Span {
    uintptr_t start, end;
    bool holds(uintptr_t at, size_t size) const { return start <= at && at < end && size <= end - at; }
};

struct Fiber {
    jmp_buf saved;
    Span stack;
    State state;
    uint3 index;
    unsigned stores, mask;
    int site, source;  // the barrier's line or the kind of exchange; the lane that it reads
    uint64_t given, taken;
} fibers[1024], *running;

jmp_buf scheduler, escape;
std::map<uintptr_t, uintptr_t> allocations;
Span image, shared, recent[2];
void (*kernel)(void **);
void **arguments;
unsigned threads;
uint64_t seed;
char message[400];

uint32_t draw() { return (seed = seed * 6364136223846793005u + 1442695040888963407u) >> 33; }

// A step with which counting modulo n visits every number once.
uint64_t stride(uint64_t n) {
    uint64_t step = draw() % n + 1;
    while (std::gcd(step, n) != 1) step++;
    return step;
}

[[noreturn]] void fail(const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    int used = vsnprintf(message, 300, format, rest);
    va_end(rest);
    snprintf(message + std::min(used, 299), 100, " (block %u, thread %u)", blockIdx.x, threadIdx.x);
    _longjmp(escape, 1);
}

void suspend(State state) {
    running->state = state;
    if (!_setjmp(running->saved)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        suspend(DONE);
        kernel(arguments);
    }
}

// Switching contexts costs a system call, so only a fiber's first entry does it.
void start(Fiber &fiber) {
    if (!fiber.stack.start) {
        void *stack = mmap(0, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (stack == MAP_FAILED) fail("the host has no memory for a stack");
        mprotect(stack, 4096, PROT_NONE);
        fiber.stack = {(uintptr_t)stack, (uintptr_t)stack + STACK};
    }
    ucontext_t context;
    getcontext(&context);
    // The tops are staggered, or all of them would share a few lines of the cache.
    context.uc_stack = {(void *)fiber.stack.start, 0, STACK - (&fiber - fibers) % 64 * 576};
    makecontext(&context, fiber_main, 0);
    running = &fiber;
    if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(Fiber &fiber) {
    running = &fiber;
    threadIdx = fiber.index;
    if (!_setjmp(scheduler)) _longjmp(fiber.saved, 1);
}

// Completes the exchange that a thread has just reached, if it is the last of its mask to do so.
void try_exchange(unsigned thread) {
    Fiber *warp = fibers + (thread & ~31u), &last = fibers[thread];
    unsigned present = 0, votes = 0;
    for (unsigned lane = 0; lane < std::min(32u, threads - (thread & ~31u)); lane++) {
        Fiber &other = warp[lane];
        if (!(last.mask >> lane & 1) || other.state == DONE) continue;
        if (other.state != AT_EXCHANGE || other.mask != last.mask || other.site != last.site) return;
        present |= 1u << lane;
        votes |= unsigned(other.given & 1) << lane;
    }
    for (unsigned lane = 0; lane < 32; lane++) {
        if (!(present >> lane & 1)) continue;
        Fiber &each = warp[lane];
        each.state = READY;
        if (each.site == BALLOT) each.taken = votes;
        else if (present >> each.source & 1) each.taken = warp[each.source].given;
        else memset(&each.taken, POISON, sizeof each.taken);
    }
}

void release_barrier() {
    int site = 0, votes = 0;
    for (unsigned t = 0; t < threads; t++) {
        Fiber &each = fibers[t];
        threadIdx = each.index;
        if (each.state == DONE) continue;
        if (each.state == AT_EXCHANGE) fail("a warp waits for lanes of its mask that never come");
        if (site && each.site != site) fail("threads wait at lines %d and %d", site, each.site);
        site = each.site;
        votes += each.given;
    }
    for (unsigned t = 0; t < threads; t++)
        if (fibers[t].state != DONE) fibers[t].state = READY, fibers[t].taken = votes;
}

void run_block() {
    memset((void *)shared.start, POISON, shared.end - shared.start);
    for (unsigned t = 0; t < threads; t++) fibers[t].state = READY, fibers[t].stores = 0;
    uint64_t step = stride(threads) % threads;
    for (unsigned left = threads; left;) {
        bool moved = false;
        for (unsigned n = 0, t = draw() % threads; n < threads; n++, t = (t + step) % threads) {
            if (fibers[t].state == AT_EXCHANGE) try_exchange(t);  // a lane may since have left
            if (fibers[t].state != READY) continue;
            resume(fibers[t]);
            moved = true;
            left -= fibers[t].state == DONE;
        }
        if (!moved) release_barrier();
    }
}

// Says whether the bytes are global memory, and fails unless a kernel may touch them.
bool check(const void *address, size_t size, size_t alignment, const char *verb) {
    uintptr_t at = (uintptr_t)address;
    if (!running) return false;
    if (at & (alignment - 1)) fail("a misaligned %s of %zu bytes", verb, size);
    if (recent[0].holds(at, size) || recent[1].holds(at, size)) return true;
    if (running->stack.holds(at, size) || shared.holds(at, size) || image.holds(at, size)) return false;
    if (at >= (uintptr_t)&threadIdx && at < (uintptr_t)(&threadIdx + 1)) return false;
    for (uint3 *index : {&blockIdx, &blockDim, &gridDim})
        if (at >= (uintptr_t)index && at < (uintptr_t)(index + 1)) return false;
    auto above = allocations.upper_bound(at);
    if (above != allocations.begin()) {
        Span span = {std::prev(above)->first, std::prev(above)->second};
        if (span.holds(at, size)) return recent[1] = recent[0], recent[0] = span, true;
    }
    fail("a %s of %zu bytes at %p, which is out of bounds or has been freed", verb, size, address);
}

// Other threads run before a thread's first store, and some later ones, so that races lose updates.
void store(const void *address, size_t size, size_t alignment) {
    if (check(address, size, alignment, "write") && (!running->stores++ || draw() % 8 == 0))
        suspend(READY);
}

struct Module { uintptr_t image_start, image_end, anchor_offset, shared_size; };
struct Search { uintptr_t code, anchor; Module *found; };

int inspect(dl_phdr_info *info, size_t, void *data) {
    Search &search = *(Search *)data;
    Module module = {UINTPTR_MAX, 0, search.anchor - (uintptr_t)info->dlpi_tls_data, 0};
    for (auto *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum; part++) {
        if (part->p_type == PT_TLS) module.shared_size = part->p_memsz;
        if (part->p_type != PT_LOAD) continue;
        module.image_start = std::min(module.image_start, info->dlpi_addr + part->p_vaddr);
        module.image_end = std::max(module.image_end, info->dlpi_addr + part->p_vaddr + part->p_memsz);
    }
    if (!Span{module.image_start, module.image_end}.holds(search.code, 1)) return 0;
    *search.found = module;
    return 1;
}

struct Location { const char *file; unsigned line; };

}  // namespace

extern "C" {

void standin_admit(uintptr_t start, size_t size) { allocations[start] = start + size; }

void standin_retire(uintptr_t start) {
    allocations.erase(start);
    recent[0] = recent[1] = {};
}

void standin_inspect(void *(*anchor)(), Module *module) {
    Search search = {(uintptr_t)anchor, (uintptr_t)anchor(), module};
    dl_iterate_phdr(inspect, &search);
}

// Returns what went wrong, or null.
const char *standin_launch(void *(*anchor)(), const Module *module, void (*entry)(void **),
                           void **given, const unsigned *sizes) {
    static unsigned started;
    if (_setjmp(escape)) {
        started = 0;  // the fibers were left in the middle of the kernel
        running = nullptr;
        return message;
    }
    kernel = entry, arguments = given;
    gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], sizes[4], sizes[5]};
    threads = blockDim.x * blockDim.y * blockDim.z;
    image = {module->image_start, module->image_end};
    shared.start = (uintptr_t)anchor() - module->anchor_offset;
    shared.end = shared.start + module->shared_size;
    for (; started < threads; started++) start(fibers[started]);
    for (unsigned t = 0; t < threads; t++)
        fibers[t].index = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
    uint64_t blocks = (uint64_t)gridDim.x * gridDim.y * gridDim.z;
    seed = blocks * 1031 + threads;  // a launch repeats, whatever ran before it
    uint64_t step = stride(blocks);
    for (uint64_t n = 0, b = draw() % blocks; n < blocks; n++, b = (b + step) % blocks) {
        blockIdx = {unsigned(b % gridDim.x), unsigned(b / gridDim.x % gridDim.y),
                    unsigned(b / gridDim.x / gridDim.y)};
        run_block();
    }
    running = nullptr;
    return nullptr;
}

void standin_yield() { suspend(READY); }
void standin_trap() { fail("a trap"); }

void standin_atomic(const void *address, size_t size) {
    if (!check(address, size, size, "atomic") && running->stack.holds((uintptr_t)address, size))
        fail("an atomic on local memory");
}

int standin_barrier(int line, int vote) {
    running->site = line, running->given = vote;
    suspend(AT_BARRIER);
    return running->taken;
}

uint64_t standin_exchange(Exchange how, unsigned mask, uint64_t value, int operand, int width) {
    int lane = (running - fibers) % 32, first = lane & -width, source = lane;
    if (!(mask >> lane & 1)) fail("a lane is missing from its own mask");
    if (how == INDEX) source = first + (operand & (width - 1));
    if (how == DOWN && lane + operand < first + width) source = lane + operand;
    if (how == UP && lane - operand >= first) source = lane - operand;
    if (how == XOR && (lane ^ operand) < first + width) source = lane ^ operand;
    running->site = how, running->mask = mask, running->given = value, running->source = source;
    suspend(AT_EXCHANGE);
    return running->taken;
}

void __tsan_init() {}
void __tsan_read_range(void *at, size_t size) { check(at, size, 1, "read"); }
void __tsan_write_range(void *at, size_t size) { store(at, size, 1); }
#define ACCESSES(size) \
    void __tsan_read##size(void *at) { check(at, size, size, "read"); } \
    void __tsan_write##size(void *at) { store(at, size, size); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)

#define UNDEFINED(hook, what) \
    void __ubsan_handle_##hook(Location *where) { fail(what " at line %u", where->line); }
UNDEFINED(add_overflow, "signed overflow")
UNDEFINED(sub_overflow, "signed overflow")
UNDEFINED(mul_overflow, "signed overflow")
UNDEFINED(negate_overflow, "signed overflow")
UNDEFINED(divrem_overflow, "an undefined division")
UNDEFINED(shift_out_of_bounds, "an undefined shift")
UNDEFINED(out_of_bounds, "an index outside its array")
UNDEFINED(float_cast_overflow, "a conversion out of range")
UNDEFINED(load_invalid_value, "a bool that is neither 0 nor 1")
UNDEFINED(missing_return, "a missing return")
UNDEFINED(builtin_unreachable, "unreachable code")

}
