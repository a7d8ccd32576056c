/* The state of one render: its values, its heap and its limits.
 *
 * The vm owns every allocation, so a failure is a longjmp out of the render, and no code in this folder
 * cleans up or returns errors. A mark-and-sweep collector runs between statements. Everything that a
 * statement allocates or evaluates is pinned until that statement ends, so locals may hold values. */
#pragma once

#include "base/arith.h"
#include "base/array.h"

#include <setjmp.h>

enum value_kind {
    KIND_MISSING, /* an argument that was not given; templates never see it */
    KIND_NONE,
    KIND_BOOLEAN,
    KIND_INTEGER,
    KIND_FLOAT,
    KIND_POINTER, /* a C pointer in a record's field */
    /* The remaining kinds are slices of a block. These hold bytes: */
    KIND_UNDEFINED, /* the bytes are the name that was not found */
    KIND_STRING,
    /* These hold items, and are immutable: */
    KIND_LIST,
    KIND_TUPLE,
    KIND_RANGE,
    KIND_KEYS,
    KIND_VALUES,
    KIND_ITEMS,
    KIND_DICT, /* keys and values alternate */
    /* These are records, whose items are mutable fields: */
    KIND_GENERATOR,
    KIND_NAMESPACE,
    KIND_CYCLER,
    KIND_LOOP,
    KIND_MACRO,
    KIND_FUNCTION,
};

/* Slices share blocks, so slicing copies nothing. A slice that ends where its block's used part ends can grow
 * in place without affecting any other slice, which makes `ns.out = ns.out + piece` linear. */
typedef struct jinja_value {
    enum value_kind kind;
    bool safe;  /* a Markup string: text that is added to it gets HTML-escaped */
    bool huge;  /* an integer above INT64_MAX, stored as unsigned; JSON schemas use these as bounds */
    bool group; /* a tuple from groupby, which has .grouper and .list */
    uint32_t start, count;
    union {
        int64_t integer;
        double real;
        const void *pointer;
        struct heap_block *block; /* may be NULL when count is 0 */
    };
} value;

/* One allocation: `capacity` values, or `capacity` bytes followed by a bit for each that marks it literal. */
struct heap_block {
    struct heap_block *next;    /* in the list of all blocks */
    struct heap_block *pending; /* in the collector's list of blocks still to scan */
    uint32_t used, capacity;
    bool holds_values, reached;
    bool any_literal, any_non_ascii;
    _Alignas(value) char data[];
};

/* A step is roughly the time to evaluate one node, or to copy or search this many bytes. */
enum { BYTES_PER_STEP = 32 };

struct vm {
    jmp_buf on_failure;
    sl_error *error;
    bool refused; /* the template called raise_exception */
    int line;
    value output;

    uint64_t steps, step_limit;
    uintptr_t stack_start;
    uint64_t bytes, peak_bytes, byte_limit;

    struct heap_block *blocks;
    struct ARRAY_OF(struct heap_block *) pins;
    uint64_t collect_at; /* collect once `bytes` reaches this */
    unsigned collection_paused;
};

/* These end the render. vm_fail adds the line number and a remedy; vm_abort expects vm->error to be set. */
__attribute__((format(printf, 2, 3))) _Noreturn void vm_fail(struct vm *vm, const char *format, ...);
_Noreturn void vm_abort(struct vm *vm);

static inline void vm_spend(struct vm *vm, uint64_t steps)
{
    vm->steps += steps;
    if (vm->steps > vm->step_limit)
        vm_fail(vm, "the template takes too many steps");
}

/* Spends a step and checks the stack depth. Every recursive cycle must call it. */
void vm_enter(struct vm *vm);

/* Returns a zeroed block, pinned. */
struct heap_block *vm_allocate(struct vm *vm, uint64_t capacity, bool holds_values);

/* Returns true if the slice can grow in place by `extra`. Otherwise points it, emptied, at a new block that
 * is large enough, and returns false: the caller then copies the old contents. */
bool vm_make_room(struct vm *vm, value *slice, uint64_t extra);

value vm_pin(struct vm *vm, value v);

/* Drops the pins beyond the first `pin_count`, and collects garbage if enough may have built up. */
void vm_unpin(struct vm *vm, size_t pin_count);

void vm_free(struct vm *vm);
