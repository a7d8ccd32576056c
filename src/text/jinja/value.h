/* Making and inspecting values, with Python's rules for truth, equality, order and iteration. */
#pragma once

#include "text/jinja/vm.h"

#define MISSING ((value){.kind = KIND_MISSING})
#define NONE ((value){.kind = KIND_NONE})
#define UNDEFINED ((value){.kind = KIND_UNDEFINED})
#define EMPTY_STRING ((value){.kind = KIND_STRING})
#define EMPTY_LIST ((value){.kind = KIND_LIST})
#define EMPTY_DICT ((value){.kind = KIND_DICT})

static inline value boolean_value(bool truth)
{
    return (value){.kind = KIND_BOOLEAN, .integer = truth};
}

static inline value integer_value(int64_t integer)
{
    return (value){.kind = KIND_INTEGER, .integer = integer};
}

static inline value float_value(double real)
{
    return (value){.kind = KIND_FLOAT, .real = real};
}

static inline value pointer_value(const void *pointer)
{
    return (value){.kind = KIND_POINTER, .pointer = pointer};
}

/* Reinterprets a slice as another kind. */
static inline value as_kind(value v, enum value_kind kind)
{
    v.kind = kind;
    return v;
}

/* The subslice [from, to), counted in a string's bytes or a list's items. */
static inline value cut(value v, size_t from, size_t to)
{
    v.start += (uint32_t)from;
    v.count = (uint32_t)(to - from);
    v.group = false;
    return v;
}

static inline bool is_integer(value v)
{
    return v.kind == KIND_BOOLEAN || v.kind == KIND_INTEGER;
}

static inline bool is_number(value v)
{
    return is_integer(v) || v.kind == KIND_FLOAT;
}

static inline bool is_indexable(value v)
{
    return v.kind >= KIND_STRING && v.kind <= KIND_RANGE;
}

static inline bool is_sized(value v)
{
    return v.kind >= KIND_UNDEFINED && v.kind <= KIND_DICT;
}

/* Whether an optional argument is present and not none. */
static inline bool is_given(value v)
{
    return v.kind > KIND_NONE;
}

/* The items of a list or dict, or the fields of a record. */
static inline value *items_of(value v)
{
    return (value *)v.block->data + v.start;
}

/* Removes and returns the first item. The list must not be empty. */
static inline value list_shift(value *list)
{
    *list = cut(*list, 1, list->count);
    return items_of(*list)[-1];
}

void list_reserve(struct vm *vm, value *list, uint64_t extra);
void list_push(struct vm *vm, value *list, value item);
void list_extend(struct vm *vm, value *list, value more);

/* Makes a list, a tuple or a record from a C array. */
value list_new(struct vm *vm, enum value_kind kind, const value *items, size_t count);
#define LIST_OF(vm, kind, ...) list_new(vm, kind, (value[]){__VA_ARGS__}, COUNT_OF(((value[]){__VA_ARGS__})))

/* Returns a pointer to the key's value, or NULL. */
value *dict_find(struct vm *vm, value dict, value key);

/* Overwrites in place, so the dict must not be shared. */
void dict_set(struct vm *vm, value *dict, value key, value item);

/* dict.keys(), .values() or .items(), for KIND_KEYS, KIND_VALUES or KIND_ITEMS. */
value dict_view(struct vm *vm, value dict, enum value_kind kind);

/* The field indexes of records that several files use. */
enum { GENERATOR_REST };
enum { NAMESPACE_DICT };
enum { CYCLER_ITEMS, CYCLER_POSITION };

/* Python's name for the type. */
const char *value_type(value v);

bool value_truth(value v);
bool value_equal(struct vm *vm, value a, value b);

enum value_ordering { ORDER_NONE = 0, ORDER_LESS = 1, ORDER_SAME = 2, ORDER_MORE = 4 };
enum value_ordering value_order(struct vm *vm, value a, value b);

bool value_contains(struct vm *vm, value container, value item);
size_t value_length(struct vm *vm, value v);

/* The items that iterating would yield, as a list. Exhausts a generator. */
value value_items(struct vm *vm, value v);

/* A new list of `items`, stably sorted by the parallel list `keys`. */
value value_sort(struct vm *vm, value items, value keys, bool reverse);

/* These check a type, and fail the render if it is wrong. */
value need_defined(struct vm *vm, value v);
value need_string(struct vm *vm, value v);
value need_dict(struct vm *vm, value v);
value need_hashable(struct vm *vm, value v);
int64_t need_integer(struct vm *vm, value v);
double need_number(struct vm *vm, value v);

/* Fails with a type error. `wanted` is a phrase such as "a string". */
_Noreturn void value_reject(struct vm *vm, value v, const char *wanted);
