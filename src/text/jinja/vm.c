#include "text/jinja/vm.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* Depth is measured in bytes of stack, so that a render is safe on a thread that has 256 KiB. */
#ifdef __SANITIZE_ADDRESS__
enum { STACK_LIMIT = 1024 * KIB };
#else
enum { STACK_LIMIT = 192 * KIB };
#endif

enum {
    LENGTH_LIMIT = 64 * MIB, /* of any one string or list, the output included */
    GARBAGE_ALLOWANCE = 256 * KIB,
};

void vm_escape(struct vm *vm)
{
    longjmp(vm->escape, 1);
}

void vm_fail(struct vm *vm, const char *format, ...)
{
    char cause[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set(vm->error, SL_ERROR_TEMPLATE, "template line %d: %s; correct the template or its input",
              vm->line, cause);
    vm_escape(vm);
}

void vm_enter(struct vm *vm)
{
    vm_spend(vm, 1);
    if ((uintptr_t)__builtin_frame_address(0) + STACK_LIMIT < vm->stack_start)
        vm_fail(vm, "the template nests too deeply");
}

static void take_bytes(struct vm *vm, uint64_t bytes)
{
    vm->bytes += bytes;
    if (vm->bytes > vm->byte_limit)
        vm_fail(vm, "the template needs too much memory");
    vm->peak_bytes = MAX(vm->peak_bytes, vm->bytes);
}

static void pin_block(struct vm *vm, struct block *block)
{
    size_t capacity = vm->pins.capacity;
    if (vm->pins.count == capacity) {
        if (!ARRAY_RESERVE(&vm->pins, 1, vm->error))
            vm_escape(vm);
        take_bytes(vm, (vm->pins.capacity - capacity) * sizeof *vm->pins.items);
    }
    vm->pins.items[vm->pins.count++] = block;
}

static struct block *block_of(value v)
{
    return v.kind >= KIND_UNDEFINED ? v.block : NULL;
}

value vm_pin(struct vm *vm, value v)
{
    if (block_of(v))
        pin_block(vm, v.block);
    return v;
}

static uint64_t block_size(uint64_t capacity, bool holds_values)
{
    /* Bits are moved a byte at a time from any position, which may touch one byte more. */
    return sizeof(struct block) + (holds_values ? capacity * sizeof(value) : capacity + capacity / 8 + 2);
}

static void check_length(struct vm *vm, uint64_t length)
{
    if (length > LENGTH_LIMIT)
        vm_fail(vm, "a string or list is too long");
}

struct block *vm_allocate(struct vm *vm, uint64_t capacity, bool holds_values)
{
    check_length(vm, capacity);
    uint64_t size = block_size(capacity, holds_values);
    vm_spend(vm, 4 + size / BYTES_PER_STEP);
    take_bytes(vm, size);
    struct block *block = allocate(1, size, vm->error);
    if (!block)
        vm_escape(vm);
    block->next = vm->blocks;
    block->capacity = (uint32_t)capacity;
    block->holds_values = holds_values;
    vm->blocks = block;
    pin_block(vm, block);
    return block;
}

bool vm_make_room(struct vm *vm, value *window, uint64_t extra)
{
    const struct block *block = window->block;
    if (block && window->start + window->count == block->used && extra <= block->capacity - block->used)
        return true;
    check_length(vm, extra);
    uint64_t needed = window->count + extra;
    check_length(vm, needed);
    bool holds_values = window->kind > KIND_STRING;
    uint64_t spare = window->count ? MAX(needed / 2, holds_values ? 4 : 32) : 0;
    window->block = vm_allocate(vm, MIN(needed + spare, LENGTH_LIMIT), holds_values);
    window->start = window->count = 0;
    return false;
}

static void reach(struct block *block, struct block **pending)
{
    if (!block || block->reached)
        return;
    block->reached = true;
    block->pending = *pending;
    *pending = block;
}

static void mark(struct vm *vm)
{
    struct block *pending = NULL;
    reach(vm->output.block, &pending);
    for (size_t i = 0; i < vm->pins.count; i++)
        reach(vm->pins.items[i], &pending);
    while (pending) {
        const struct block *block = pending;
        pending = block->pending;
        for (size_t i = 0; block->holds_values && i < block->used; i++)
            reach(block_of(((const value *)block->data)[i]), &pending);
    }
}

static void sweep(struct vm *vm)
{
    for (struct block **link = &vm->blocks; *link;) {
        struct block *block = *link;
        if (block->reached) {
            block->reached = false;
            link = &block->next;
        } else {
            *link = block->next;
            vm->bytes -= block_size(block->capacity, block->holds_values);
            free(block);
        }
    }
}

void vm_unpin(struct vm *vm, size_t pin_count)
{
    vm->pins.count = pin_count;
    if (vm->bytes < vm->collect_at || vm->collection_paused)
        return;
    mark(vm);
    sweep(vm);
    vm->collect_at = vm->bytes + vm->bytes / 2 + GARBAGE_ALLOWANCE;
}

void vm_free(struct vm *vm)
{
    sweep(vm);
    free(vm->pins.items);
}
