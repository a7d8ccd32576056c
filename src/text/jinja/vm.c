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

void vm_abort(struct vm *vm)
{
    longjmp(vm->on_failure, 1);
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
    vm_abort(vm);
}

void vm_enter(struct vm *vm)
{
    vm_spend(vm, 1);
    if ((uintptr_t)__builtin_frame_address(0) + STACK_LIMIT < vm->stack_start)
        vm_fail(vm, "the template nests too deeply");
}

static void charge_bytes(struct vm *vm, uint64_t bytes)
{
    vm->bytes += bytes;
    if (vm->bytes > vm->byte_limit)
        vm_fail(vm, "the template needs too much memory");
    vm->peak_bytes = MAX(vm->peak_bytes, vm->bytes);
}

static void pin_block(struct vm *vm, struct heap_block *block)
{
    size_t capacity = vm->pins.capacity;
    if (vm->pins.count == capacity) {
        if (!ARRAY_RESERVE(&vm->pins, 1, vm->error))
            vm_abort(vm);
        charge_bytes(vm, (vm->pins.capacity - capacity) * sizeof *vm->pins.items);
    }
    vm->pins.items[vm->pins.count++] = block;
}

static struct heap_block *block_of(value v)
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
    /* Marks are copied eight at a time from any bit position, which may touch one byte past the last. */
    return sizeof(struct heap_block) +
           (holds_values ? capacity * sizeof(value) : capacity + capacity / 8 + 2);
}

static void check_length(struct vm *vm, uint64_t length)
{
    if (length > LENGTH_LIMIT)
        vm_fail(vm, "a string or list is too long");
}

struct heap_block *vm_allocate(struct vm *vm, uint64_t capacity, bool holds_values)
{
    check_length(vm, capacity);
    uint64_t size = block_size(capacity, holds_values);
    vm_spend(vm, 4 + size / BYTES_PER_STEP);
    charge_bytes(vm, size);
    struct heap_block *block = allocate(1, size, vm->error);
    if (!block)
        vm_abort(vm);
    block->next = vm->blocks;
    block->capacity = (uint32_t)capacity;
    block->holds_values = holds_values;
    vm->blocks = block;
    pin_block(vm, block);
    return block;
}

bool vm_make_room(struct vm *vm, value *slice, uint64_t extra)
{
    const struct heap_block *block = slice->block;
    if (block && slice->start + slice->count == block->used && extra <= block->capacity - block->used)
        return true;
    check_length(vm, extra);
    uint64_t needed = slice->count + extra;
    check_length(vm, needed);
    bool holds_values = slice->kind > KIND_STRING;
    uint64_t spare = slice->count ? MAX(needed / 2, holds_values ? 4 : 32) : 0;
    slice->block = vm_allocate(vm, MIN(needed + spare, LENGTH_LIMIT), holds_values);
    slice->start = slice->count = 0;
    return false;
}

static void mark_block(struct heap_block *block, struct heap_block **pending)
{
    if (!block || block->reached)
        return;
    block->reached = true;
    block->pending = *pending;
    *pending = block;
}

static void mark(struct vm *vm)
{
    struct heap_block *pending = NULL;
    mark_block(vm->output.block, &pending);
    for (size_t i = 0; i < vm->pins.count; i++)
        mark_block(vm->pins.items[i], &pending);
    while (pending) {
        const struct heap_block *block = pending;
        pending = block->pending;
        for (size_t i = 0; block->holds_values && i < block->used; i++)
            mark_block(block_of(((const value *)block->data)[i]), &pending);
    }
}

static void sweep(struct vm *vm)
{
    for (struct heap_block **link = &vm->blocks; *link;) {
        struct heap_block *block = *link;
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
