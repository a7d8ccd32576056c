#include "text/jinja/value.h"

#include "text/jinja/str.h"

#include <math.h>
#include <string.h>

static void copy_items(value *list, value more)
{
    if (!more.count)
        return;
    memcpy(items_of(*list) + list->count, items_of(more), more.count * sizeof(value));
    list->count += more.count;
    list->block->used += more.count;
}

void list_reserve(struct vm *vm, value *list, uint64_t extra)
{
    value old = *list;
    if (!vm_make_room(vm, list, extra))
        copy_items(list, old);
}

void list_push(struct vm *vm, value *list, value item)
{
    vm_spend(vm, 1);
    list_reserve(vm, list, 1);
    items_of(*list)[list->count++] = item;
    list->block->used++;
}

void list_extend(struct vm *vm, value *list, value more)
{
    vm_spend(vm, 1 + more.count);
    list_reserve(vm, list, more.count);
    copy_items(list, more);
}

value list_new(struct vm *vm, enum value_kind kind, const value *items, size_t count)
{
    value list = {.kind = kind, .block = vm_allocate(vm, count, true)};
    memcpy(list.block->data, items, count * sizeof *items);
    list.count = list.block->used = (uint32_t)count;
    return list;
}

value *dict_find(struct vm *vm, value dict, value key)
{
    vm_spend(vm, dict.count / 8);
    for (size_t i = 0; i < dict.count; i += 2) {
        value *pair = items_of(dict) + i;
        if (key.kind == KIND_STRING && pair->count != key.count)
            continue;
        if (value_equal(vm, *pair, key))
            return pair + 1;
    }
    return NULL;
}

void dict_set(struct vm *vm, value *dict, value key, value item)
{
    value *existing = dict_find(vm, *dict, need_hashable(vm, key));
    if (existing) {
        *existing = item;
        return;
    }
    list_reserve(vm, dict, 2);
    list_push(vm, dict, key);
    list_push(vm, dict, item);
}

value dict_view(struct vm *vm, value dict, enum value_kind kind)
{
    value view = {.kind = kind};
    list_reserve(vm, &view, dict.count / 2);
    for (size_t i = 0; i < dict.count; i += 2) {
        value pair = as_kind(cut(dict, i, i + 2), KIND_TUPLE);
        list_push(vm, &view, kind == KIND_ITEMS ? pair : items_of(pair)[kind == KIND_KEYS ? 0 : 1]);
    }
    return view;
}

const char *value_type(value v)
{
    static const char *const names[] = {
        [KIND_MISSING] = "nothing",  [KIND_NONE] = "NoneType",       [KIND_BOOLEAN] = "bool",
        [KIND_INTEGER] = "int",      [KIND_FLOAT] = "float",         [KIND_UNDEFINED] = "Undefined",
        [KIND_STRING] = "str",       [KIND_LIST] = "list",           [KIND_TUPLE] = "tuple",
        [KIND_RANGE] = "range",      [KIND_KEYS] = "dict_keys",      [KIND_VALUES] = "dict_values",
        [KIND_ITEMS] = "dict_items", [KIND_DICT] = "dict",           [KIND_GENERATOR] = "generator",
        [KIND_CYCLER] = "Cycler",    [KIND_NAMESPACE] = "Namespace", [KIND_LOOP] = "LoopContext",
        [KIND_MACRO] = "Macro",      [KIND_FUNCTION] = "function",
    };
    return names[v.kind];
}

bool value_truth(value v)
{
    if (is_integer(v))
        return v.integer != 0;
    if (v.kind == KIND_FLOAT)
        return v.real != 0;
    return v.kind != KIND_UNDEFINED && v.count > 0;
}

/* A long double holds every 64-bit integer and every double exactly, so mixed comparisons are exact. */
static long double exact_number(value v)
{
    if (v.kind == KIND_FLOAT)
        return v.real;
    return v.huge ? (long double)(uint64_t)v.integer : (long double)v.integer;
}

/* The length of the common prefix of two lists. */
static size_t common_prefix(struct vm *vm, value a, value b)
{
    vm_enter(vm);
    size_t i = 0;
    while (i < a.count && i < b.count && value_equal(vm, items_of(a)[i], items_of(b)[i]))
        i++;
    return i;
}

static bool is_subset(struct vm *vm, value a, value b)
{
    vm_enter(vm);
    bool subset = true;
    for (size_t i = 0; subset && i < a.count; i += a.kind == KIND_DICT ? 2 : 1) {
        if (a.kind == KIND_DICT) {
            const value *other = dict_find(vm, b, items_of(a)[i]);
            subset = other && value_equal(vm, items_of(a)[i + 1], *other);
        } else {
            subset = value_contains(vm, b, items_of(a)[i]);
        }
    }
    return subset;
}

bool value_equal(struct vm *vm, value a, value b)
{
    vm_spend(vm, 1);
    if (is_number(a) && is_number(b))
        return exact_number(a) == exact_number(b);
    if (a.kind != b.kind)
        return false;
    if (a.kind <= KIND_UNDEFINED)
        return true;
    if (a.count != b.count)
        return false;
    if (a.block == b.block && a.start == b.start)
        return true;
    switch (a.kind) {
    case KIND_STRING:
        vm_spend(vm, a.count / BYTES_PER_STEP);
        return memcmp(str_bytes(a), str_bytes(b), a.count) == 0;
    case KIND_LIST:
    case KIND_TUPLE:
    case KIND_RANGE: return common_prefix(vm, a, b) == a.count;
    case KIND_KEYS:
    case KIND_ITEMS:
    case KIND_DICT: return is_subset(vm, a, b);
    default: return false;
    }
}

static enum value_ordering order_numbers(long double a, long double b)
{
    if (isunordered(a, b))
        return ORDER_NONE;
    if (a == b)
        return ORDER_SAME;
    return a < b ? ORDER_LESS : ORDER_MORE;
}

enum value_ordering value_order(struct vm *vm, value a, value b)
{
    vm_spend(vm, 1);
    if (is_number(a) && is_number(b))
        return order_numbers(exact_number(a), exact_number(b));
    need_defined(vm, a);
    need_defined(vm, b);
    if (a.kind != b.kind || a.kind < KIND_STRING || a.kind > KIND_TUPLE)
        vm_fail(vm, "cannot order %s and %s", value_type(a), value_type(b));

    size_t shorter = MIN(a.count, b.count);
    if (a.kind == KIND_STRING) {
        vm_spend(vm, shorter / BYTES_PER_STEP);
        int sign = memcmp(str_bytes(a), str_bytes(b), shorter);
        return sign ? order_numbers(sign, 0) : order_numbers(a.count, b.count);
    }
    size_t i = common_prefix(vm, a, b);
    if (i == shorter)
        return order_numbers(a.count, b.count);
    vm_enter(vm);
    return value_order(vm, items_of(a)[i], items_of(b)[i]);
}

bool value_contains(struct vm *vm, value container, value item)
{
    if (container.kind == KIND_STRING)
        return str_find(vm, container, need_string(vm, item), 0) != NOT_FOUND;
    if (container.kind == KIND_DICT)
        return dict_find(vm, container, need_hashable(vm, item)) != NULL;
    value items = value_items(vm, container);
    for (size_t i = 0; i < items.count; i++) {
        if (!value_equal(vm, items_of(items)[i], item))
            continue;
        if (container.kind == KIND_GENERATOR)
            items_of(container)[GENERATOR_REST] = cut(items, i + 1, items.count);
        return true;
    }
    return false;
}

size_t value_length(struct vm *vm, value v)
{
    if (!is_sized(v))
        value_reject(vm, v, "something with a length");
    switch (v.kind) {
    case KIND_UNDEFINED: return 0;
    case KIND_STRING: return str_length(vm, v);
    case KIND_DICT: return v.count / 2;
    default: return v.count;
    }
}

value value_items(struct vm *vm, value v)
{
    value list = EMPTY_LIST;
    if (v.kind == KIND_STRING) {
        list_reserve(vm, &list, str_length(vm, v));
        v.safe = false;
        for (size_t at = 0; at < v.count;) {
            size_t from = at;
            str_next(v, &at);
            list_push(vm, &list, cut(v, from, at));
        }
    } else if (v.kind == KIND_GENERATOR) {
        list = vm_pin(vm, items_of(v)[GENERATOR_REST]);
        items_of(v)[GENERATOR_REST] = EMPTY_LIST;
    } else if (!is_sized(v)) {
        value_reject(vm, v, "something iterable");
    } else if (v.kind != KIND_UNDEFINED) {
        list = v.kind == KIND_DICT ? dict_view(vm, v, KIND_KEYS) : cut(v, 0, v.count);
    }
    return as_kind(list, KIND_LIST);
}

/* A merge sort of indexes. qsort is not stable, and a failed comparison must not longjmp out of it. */
static void sort_indexes(struct vm *vm, const value *keys, enum value_ordering misplaced, uint32_t *indexes,
                         uint32_t *spare, size_t count)
{
    if (count < 2)
        return;
    size_t half = count / 2;
    sort_indexes(vm, keys, misplaced, indexes, spare, half);
    sort_indexes(vm, keys, misplaced, indexes + half, spare, count - half);
    memcpy(spare, indexes, half * sizeof *indexes);
    for (size_t left = 0, right = half, out = 0; left < half; out++) {
        bool swap = right < count && value_order(vm, keys[spare[left]], keys[indexes[right]]) == misplaced;
        indexes[out] = swap ? indexes[right++] : spare[left++];
    }
}

value value_sort(struct vm *vm, value items, value keys, bool reverse)
{
    value sorted = EMPTY_LIST;
    if (!items.count)
        return sorted;
    uint32_t *indexes = (uint32_t *)vm_allocate(vm, 2 * sizeof *indexes * items.count, false)->data;
    for (uint32_t i = 0; i < items.count; i++)
        indexes[i] = i;
    sort_indexes(vm, items_of(keys), reverse ? ORDER_LESS : ORDER_MORE, indexes, indexes + items.count,
                 items.count);
    list_reserve(vm, &sorted, items.count);
    for (size_t i = 0; i < items.count; i++)
        list_push(vm, &sorted, items_of(items)[indexes[i]]);
    return sorted;
}

value need_defined(struct vm *vm, value v)
{
    if (v.kind != KIND_UNDEFINED)
        return v;
    if (!v.count)
        vm_fail(vm, "a value is undefined");
    vm_fail(vm, "'%.*s' is undefined", STR_SHOWN(v));
}

void value_reject(struct vm *vm, value v, const char *wanted)
{
    vm_fail(vm, "expected %s, not %s", wanted, value_type(need_defined(vm, v)));
}

value need_string(struct vm *vm, value v)
{
    if (v.kind != KIND_STRING)
        value_reject(vm, v, "a string");
    return v;
}

value need_dict(struct vm *vm, value v)
{
    if (v.kind != KIND_DICT)
        value_reject(vm, v, "a dict");
    return v;
}

value need_hashable(struct vm *vm, value v)
{
    if (v.kind == KIND_LIST || v.kind == KIND_DICT)
        value_reject(vm, v, "a key");
    return v;
}

int64_t need_integer(struct vm *vm, value v)
{
    if (!is_integer(v))
        value_reject(vm, v, "an integer");
    if (v.huge)
        vm_fail(vm, "arithmetic beyond 64 bits is not supported");
    return v.integer;
}

double need_number(struct vm *vm, value v)
{
    if (!is_number(v))
        value_reject(vm, v, "a number");
    return (double)exact_number(v);
}
