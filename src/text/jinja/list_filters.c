/* The filters that go through their subject's items. Those that are generators in Jinja do their work at
 * once here, but their results behave alike: always true, without a length, and good for one pass. */
#include "text/jinja/builtin.h"
#include "text/jinja/edit.h"
#include "text/jinja/operator.h"
#include "text/jinja/print.h"

static value generator(struct vm *vm, value items)
{
    return LIST_OF(vm, KIND_GENERATOR, items);
}

/* The keys of a path such as "function.arguments.0". */
static value path_keys(struct vm *vm, value path)
{
    if (path.kind != KIND_STRING)
        return is_given(path) ? LIST_OF(vm, KIND_LIST, path) : EMPTY_LIST;
    value keys = edit_split(vm, path, str_new(vm, "."), -1, SIDE_LEFT);
    for (size_t i = 0; i < keys.count; i++) {
        value *key = items_of(keys) + i;
        int64_t index = 0;
        size_t at = 0;
        for (; at < 18 && str_at_any(*key, at, "0123456789"); at++)
            index = index * 10 + (str_at(*key, at) - '0');
        if (at && at == key->count)
            *key = integer_value(index);
    }
    return keys;
}

/* What each item has at a path, if one is given. */
static value pluck(struct vm *vm, value items, value path, value fallback)
{
    value keys = path_keys(vm, path), out = EMPTY_LIST;
    for (size_t i = 0; i < items.count; i++) {
        value v = items_of(items)[i];
        vm_spend(vm, keys.count);
        for (size_t k = 0; k < keys.count; k++) {
            v = operator_item(vm, v, items_of(keys)[k]);
            if (v.kind == KIND_UNDEFINED && is_given(fallback))
                v = fallback;
        }
        list_push(vm, &out, v);
    }
    return out;
}

/* The same for comparing, which ignores case unless told otherwise. */
static value sort_keys(struct vm *vm, value items, value path, value fallback, value case_sensitive)
{
    value keys = pluck(vm, items, path, fallback);
    for (size_t i = 0; !value_truth(case_sensitive) && i < keys.count; i++)
        if (items_of(keys)[i].kind == KIND_STRING)
            items_of(keys)[i] = edit_case(vm, items_of(keys)[i], CASE_LOWER);
    return keys;
}

static value filter_length(struct vm *vm, const struct call *call)
{
    return integer_value((int64_t)value_length(vm, call->self));
}

static value filter_list(struct vm *vm, const struct call *call)
{
    return value_items(vm, call->self);
}

static value filter_items(struct vm *vm, const struct call *call)
{
    value dict = call->self.kind == KIND_UNDEFINED ? EMPTY_DICT : need_dict(vm, call->self);
    return generator(vm, dict_view(vm, dict, KIND_ITEMS));
}

static value filter_first(struct vm *vm, const struct call *call)
{
    value items = is_indexable(call->self) ? call->self : value_items(vm, call->self);
    if (call->self.kind == KIND_GENERATOR && items.count)
        items_of(call->self)[GENERATOR_REST] = cut(items, 1, items.count);
    return operator_item(vm, items, integer_value(0));
}

static value filter_last(struct vm *vm, const struct call *call)
{
    if (!is_sized(call->self))
        value_reject(vm, call->self, "something with a last item");
    return operator_item(vm, is_indexable(call->self) ? call->self : value_items(vm, call->self),
                         integer_value(-1));
}

static value filter_reverse(struct vm *vm, const struct call *call)
{
    bool text = call->self.kind == KIND_STRING;
    value reversed =
        operator_slice(vm, text ? call->self : value_items(vm, call->self), NONE, NONE, integer_value(-1));
    return text || call->self.kind == KIND_GENERATOR ? reversed : generator(vm, reversed);
}

static value filter_join(struct vm *vm, const struct call *call)
{
    value items = pluck(vm, value_items(vm, call->self), call->argument[1], NONE), out = EMPTY_STRING;
    value separator = print_str(vm, value_or(call->argument[0], EMPTY_STRING));
    for (size_t i = 0; i < items.count; i++) {
        if (i)
            str_append(vm, &out, separator);
        str_append(vm, &out, print_str(vm, items_of(items)[i]));
    }
    return out;
}

static value filter_sum(struct vm *vm, const struct call *call)
{
    value items = pluck(vm, value_items(vm, call->self), call->argument[0], NONE);
    value sum = value_or(call->argument[1], integer_value(0));
    for (size_t i = 0; i < items.count; i++)
        sum = operator_apply(vm, OP_ADD, sum, items_of(items)[i]);
    return sum;
}

static value filter_extreme(struct vm *vm, const struct call *call)
{
    value items = value_items(vm, call->self);
    value keys = sort_keys(vm, items, call->argument[1], NONE, call->argument[0]);
    size_t best = 0;
    for (size_t i = 1; i < keys.count; i++)
        if (value_order(vm, items_of(keys)[i], items_of(keys)[best]) == (enum order)call->variant)
            best = i;
    return items.count ? items_of(items)[best] : UNDEFINED;
}

static value filter_unique(struct vm *vm, const struct call *call)
{
    value items = value_items(vm, call->self), seen = EMPTY_DICT, out = EMPTY_LIST;
    value keys = sort_keys(vm, items, call->argument[1], NONE, call->argument[0]);
    for (size_t i = 0; i < items.count; i++) {
        dict_set(vm, &seen, items_of(keys)[i], NONE);
        if (seen.count / 2 > out.count)
            list_push(vm, &out, items_of(items)[i]);
    }
    return generator(vm, out);
}

/* An item's key is a list with a member for each path in "name,age". */
static value filter_sort(struct vm *vm, const struct call *call)
{
    value items = value_items(vm, call->self), paths = call->argument[2], keys = EMPTY_LIST;
    paths = paths.kind == KIND_STRING ? edit_split(vm, paths, str_new(vm, ","), -1, SIDE_LEFT)
                                      : LIST_OF(vm, KIND_LIST, paths);
    for (size_t i = 0; i < items.count; i++)
        list_push(vm, &keys, EMPTY_LIST);
    for (size_t p = 0; p < paths.count; p++) {
        value column = sort_keys(vm, items, items_of(paths)[p], NONE, call->argument[1]);
        for (size_t i = 0; i < items.count; i++)
            list_push(vm, items_of(keys) + i, items_of(column)[i]);
    }
    return value_sort(vm, items, keys, value_truth(call->argument[0]));
}

static value filter_dictsort(struct vm *vm, const struct call *call)
{
    value by = need_string(vm, value_or(call->argument[1], str_new(vm, "key")));
    if (!str_is(by, "key") && !str_is(by, "value"))
        vm_fail(vm, "'dictsort' sorts by 'key' or by 'value'");
    value pairs = dict_view(vm, need_dict(vm, call->self), KIND_ITEMS);
    value keys = sort_keys(vm, pairs, integer_value(str_is(by, "value")), NONE, call->argument[0]);
    return value_sort(vm, pairs, keys, value_truth(call->argument[2]));
}

static value filter_groupby(struct vm *vm, const struct call *call)
{
    value items = value_items(vm, call->self), groups = EMPTY_LIST;
    value keys = sort_keys(vm, items, call->argument[0], call->argument[1], call->argument[2]);
    items = value_sort(vm, items, keys, false);
    keys = value_sort(vm, keys, keys, false);
    value names = pluck(vm, items, call->argument[0], call->argument[1]);
    for (size_t start = 0, end = 1; start < items.count; start = end++) {
        while (end < items.count && value_equal(vm, items_of(keys)[start], items_of(keys)[end]))
            end++;
        value group = LIST_OF(vm, KIND_TUPLE, items_of(names)[start], cut(items, start, end));
        group.group = true;
        list_push(vm, &groups, group);
    }
    return groups;
}

static size_t need_positive(struct vm *vm, value v)
{
    if (need_integer(vm, v) < 1)
        vm_fail(vm, "a count must be positive");
    return (size_t)v.integer;
}

static value filter_batch(struct vm *vm, const struct call *call)
{
    value items = value_items(vm, call->self), batches = EMPTY_LIST;
    size_t size = need_positive(vm, call->argument[0]);
    for (size_t start = 0; start < items.count; start += size) {
        value batch = cut(items, start, MIN(start + size, items.count));
        while (is_given(call->argument[1]) && batch.count < size)
            list_push(vm, &batch, call->argument[1]);
        list_push(vm, &batches, batch);
    }
    return generator(vm, batches);
}

static value filter_slice(struct vm *vm, const struct call *call)
{
    value items = value_items(vm, call->self), slices = EMPTY_LIST;
    size_t count = need_positive(vm, call->argument[0]);
    for (size_t i = 0, start = 0; i < count; i++) {
        bool longer = i < items.count % count;
        value slice = cut(items, start, start + items.count / count + longer);
        start += slice.count;
        if (is_given(call->argument[1]) && !longer)
            list_push(vm, &slice, call->argument[1]);
        list_push(vm, &slices, slice);
    }
    return generator(vm, slices);
}

static value take_argument(struct vm *vm, struct arguments *arguments)
{
    value list = arguments->positional;
    if (!list.count)
        vm_fail(vm, "a filter lacks the name of what to apply");
    arguments->positional = cut(list, 1, list.count);
    return items_of(list)[0];
}

/* Applies the filter or test that the first argument names to each item, with the other arguments. */
static value apply_to_each(struct vm *vm, value items, struct arguments arguments, bool test)
{
    value name = need_string(vm, take_argument(vm, &arguments)), out = EMPTY_LIST;
    const struct builtin *builtin = test ? builtin_test(name) : builtin_filter(name);
    if (!builtin)
        builtin_unknown(vm, test ? "test" : "filter", name);
    for (size_t i = 0; i < items.count; i++)
        list_push(vm, &out, builtin_call(vm, builtin, items_of(items)[i], arguments));
    return out;
}

static value map_attribute(struct vm *vm, const struct call *call)
{
    return pluck(vm, call->self, call->argument[0], call->argument[1]);
}

static value filter_map(struct vm *vm, const struct call *call)
{
    static const struct builtin by_attribute = {"map", "attribute ?default", map_attribute, 0};
    if (!value_truth(call->self))
        return generator(vm, EMPTY_LIST);
    value items = value_items(vm, call->self);
    return generator(vm, call->rest.positional.count ? apply_to_each(vm, items, call->rest, false)
                                                     : builtin_call(vm, &by_attribute, items, call->rest));
}

enum { REJECT = 0, SELECT = 1, BY_ATTRIBUTE = 2 };

static value filter_select(struct vm *vm, const struct call *call)
{
    value out = EMPTY_LIST;
    if (!value_truth(call->self))
        return generator(vm, out);
    struct arguments arguments = call->rest;
    value items = value_items(vm, call->self), verdicts = items;
    if (call->variant & BY_ATTRIBUTE)
        verdicts = pluck(vm, items, take_argument(vm, &arguments), NONE);
    if (arguments.positional.count)
        verdicts = apply_to_each(vm, verdicts, arguments, true);
    vm_spend(vm, items.count);
    for (size_t i = 0; i < items.count; i++)
        if (value_truth(items_of(verdicts)[i]) == (call->variant & SELECT))
            list_push(vm, &out, items_of(items)[i]);
    return generator(vm, out);
}

const struct builtin builtin_list_filters[] = {
    {"length", "", filter_length, 0},
    {"count", "", filter_length, 0},
    {"list", "", filter_list, 0},
    {"items", "", filter_items, 0},
    {"first", "", filter_first, 0},
    {"last", "", filter_last, 0},
    {"reverse", "", filter_reverse, 0},
    {"join", "?d ?attribute", filter_join, 0},
    {"sum", "?attribute ?start", filter_sum, 0},
    {"min", "?case_sensitive ?attribute", filter_extreme, ORDER_LESS},
    {"max", "?case_sensitive ?attribute", filter_extreme, ORDER_MORE},
    {"unique", "?case_sensitive ?attribute", filter_unique, 0},
    {"sort", "?reverse ?case_sensitive ?attribute", filter_sort, 0},
    {"dictsort", "?case_sensitive ?by ?reverse", filter_dictsort, 0},
    {"groupby", "attribute ?default ?case_sensitive", filter_groupby, 0},
    {"batch", "linecount ?fill_with", filter_batch, 0},
    {"slice", "slices ?fill_with", filter_slice, 0},
    {"map", "*", filter_map, 0},
    {"select", "*", filter_select, SELECT},
    {"reject", "*", filter_select, REJECT},
    {"selectattr", "*", filter_select, SELECT | BY_ATTRIBUTE},
    {"rejectattr", "*", filter_select, REJECT | BY_ATTRIBUTE},
    {0},
};
