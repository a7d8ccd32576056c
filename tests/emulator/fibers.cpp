/* The threads of a block, as fibers. A warp's lanes run one after another up to each exchange, and a warp
 * runs alone up to each barrier. Blocks alternate the order of their warps, so that a missing barrier
 * shows. */
#include "builtins.h"

#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace
{

enum { THREAD_LIMIT = 1024, STACK_BYTES = 16 << 10, COPY_LIMIT = 64 };
enum stop { AT_EXCHANGE, AT_BARRIER, AT_END };

/* A jump buffer of the compiler's: swapcontext would make a system call. */
typedef void *context[5];

struct fiber {
    context resume;
    bool started;
    stop stopped;
    unsigned exchanges, copy_count;
};

struct pending_copy {
    void *to;
    const void *from;
};

fiber fibers[THREAD_LIMIT];
pending_copy copies[THREAD_LIMIT][COPY_LIMIT];
/* The odd size keeps the tops of the stacks from sharing a cache set. */
alignas(64) char stacks[THREAD_LIMIT][STACK_BYTES + 320];
context scheduler;
lane_words exchanged[2][32];
void (*current_body)(const void *);
const void *current_argument;

[[noreturn, gnu::noinline]] void jump(context to)
{
    __builtin_longjmp(to, 1);
}

[[noreturn]] void resume(unsigned thread);

[[gnu::noinline]] void pause(stop where)
{
    fiber &self = fibers[threadIdx.x];
    self.stopped = where;
    if (__builtin_setjmp(self.resume))
        return;
    if (threadIdx.x % 32 == 31)
        jump(scheduler);
    resume(threadIdx.x + 1);
}

void serve()
{
    for (;;) {
        current_body(current_argument);
        pause(AT_END);
    }
}

void resume(unsigned thread)
{
    threadIdx.x = thread;
    if (fibers[thread].started)
        jump(fibers[thread].resume);
    fibers[thread].started = true;
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = stacks[thread];
    start.uc_stack.ss_size = sizeof stacks[thread];
    makecontext(&start, serve, 0);
    setcontext(&start);
    abort();
}

[[gnu::noinline]] void run_lanes(unsigned first)
{
    if (!__builtin_setjmp(scheduler))
        resume(first);
}

stop run_warp(unsigned first)
{
    for (unsigned lane = 0; lane < 32; lane++)
        fibers[first + lane].exchanges = 0;
    do {
        run_lanes(first);
        for (unsigned lane = 1; lane < 32; lane++)
            if (fibers[first + lane].stopped != fibers[first].stopped) {
                fputs("emulator: the lanes of a warp do not meet\n", stderr);
                abort();
            }
    } while (fibers[first].stopped == AT_EXCHANGE);
    return fibers[first].stopped;
}

} // namespace

void __syncthreads()
{
    pause(AT_BARRIER);
}

void copy_async(void *to, const void *from)
{
    unsigned &count = fibers[threadIdx.x].copy_count;
    if (((uintptr_t)to | (uintptr_t)from) % 16 || count == COPY_LIMIT) {
        fputs("emulator: an asynchronous copy is misaligned, or one too many\n", stderr);
        abort();
    }
    memset(to, 0xff, 16);
    copies[threadIdx.x][count++] = {to, from};
}

void await_copies()
{
    for (unsigned &count = fibers[threadIdx.x].copy_count; count; count--)
        memcpy(copies[threadIdx.x][count - 1].to, copies[threadIdx.x][count - 1].from, 16);
}

const lane_words *exchange_in_warp(lane_words own)
{
    lane_words *all = exchanged[fibers[threadIdx.x].exchanges++ % 2];
    all[threadIdx.x % 32] = own;
    pause(AT_EXCHANGE);
    return all;
}

void run_block(void (*body)(const void *), const void *argument)
{
    static bool backwards;
    backwards = !backwards;
    current_body = body;
    current_argument = argument;
    unsigned warps = blockDim.x / 32;
    for (uint32_t running = UINT32_MAX >> (32 - warps); running;)
        for (unsigned turn = 0; turn < warps; turn++) {
            unsigned warp = backwards ? warps - 1 - turn : turn;
            if (running >> warp & 1 && run_warp(32 * warp) == AT_END)
                running ^= 1U << warp;
        }
}
