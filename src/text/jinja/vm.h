/* The state of one render: its values, its memory and its limits.
 *
 * All memory is in blocks that the vm owns, so a failure is a longjmp out of the render and nothing in this
 * folder cleans up or passes errors back. Garbage is collected between statements. Whatever a statement makes
 * or evaluates is pinned until that statement ends, so C code may hold values freely. */
#pragma once

#include "base/arith.h"
#include "base/array.h"

#include <setjmp.h>

enum kind {
    KIND_MISSING, /* an argument that was not given; templates never see it */
    KIND_NONE,
    KIND_BOOLEAN,
    KIND_INTEGER,
    KIND_FLOAT,
    KIND_POINTER, /* a C pointer in a record's field */
    /* From here on, a value is a window on a block. First, of bytes: */
    KIND_UNDEFINED, /* the name that was not found */
    KIND_STRING,
    /* Of items: */
    KIND_LIST,
    KIND_TUPLE,
    KIND_RANGE,
    KIND_KEYS,
    KIND_VALUES,
    KIND_ITEMS,
    KIND_DICT, /* keys and values in turn */
    /* Of a record's fields, which may change: */
    KIND_GENERATOR,
    KIND_NAMESPACE,
    KIND_CYCLER,
    KIND_LOOP,
    KIND_MACRO,
    KIND_FUNCTION,
};

/* Windows share blocks, so slicing copies nothing. A window that ends where its block's used part ends can
 * grow in place without any other seeing it, which makes `ns.out = ns.out + piece` linear. */
typedef struct value {
    enum kind kind;
    bool safe;  /* a string that is Markup: what is added to it gets HTML-escaped */
    bool huge;  /* an integer above INT64_MAX, as its unsigned bits: schemas use them as bounds */
    bool group; /* a tuple from groupby, whose items have names */
    uint32_t start, count;
    union {
        int64_t integer;
        double real;
        const void *pointer;
        struct block *block; /* may be NULL when count is 0 */
    };
} value;

/* Holds values, or bytes followed by one bit for each that says whether it is literal. */
struct block {
    struct block *next;    /* of all blocks */
    struct block *pending; /* of those that the collector has yet to look into */
    uint32_t used, capacity;
    bool holds_values, reached;
    bool any_literal, any_wide; /* wide: not ASCII */
    _Alignas(value) char data[];
};

/* A step is roughly the time to evaluate one node, or to copy or search this many bytes. */
enum { BYTES_PER_STEP = 32 };

struct vm {
    jmp_buf escape;
    sl_error *error;
    bool refused;
    int line;
    value output;

    uint64_t steps, step_limit;
    uintptr_t stack_start;
    uint64_t bytes, peak_bytes, byte_limit;

    struct block *blocks;
    struct ARRAY_OF(struct block *) pins;
    uint64_t collect_at;
    unsigned collection_paused;
};

/* These end the render. The first adds the line and a remedy; the second takes vm->error as it is. */
__attribute__((format(printf, 2, 3))) _Noreturn void vm_fail(struct vm *vm, const char *format, ...);
_Noreturn void vm_escape(struct vm *vm);

static inline void vm_spend(struct vm *vm, uint64_t steps)
{
    vm->steps += steps;
    if (vm->steps > vm->step_limit)
        vm_fail(vm, "the template takes too many steps");
}

/* Spends a step and checks the depth. Every recursion passes through here. */
void vm_enter(struct vm *vm);

/* Zeroed and pinned. */
struct block *vm_allocate(struct vm *vm, uint64_t capacity, bool holds_values);

/* Makes a window end at its block's used part with room for `extra` more, moving it if need be. After a move
 * the window's contents are still to be copied: returns false then. */
bool vm_make_room(struct vm *vm, value *window, uint64_t extra);

value vm_pin(struct vm *vm, value v);

/* Drops the pins beyond the first `pin_count`, and collects garbage if enough may have built up. */
void vm_unpin(struct vm *vm, size_t pin_count);

void vm_free(struct vm *vm);
