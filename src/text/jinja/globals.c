/* The functions that a template can call by name. */
#include "text/jinja/builtin.h"
#include "text/jinja/print.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

static value global_range(struct vm *vm, const struct call *call)
{
    enum { SANDBOX_LIMIT = 100000 };
    bool has_start = call->argument[1].kind != KIND_MISSING;
    int64_t at = has_start ? need_integer(vm, call->argument[0]) : 0;
    int64_t stop = need_integer(vm, call->argument[has_start]), step = integer_or(vm, call->argument[2], 1);
    if (!step)
        vm_fail(vm, "a range's step is zero");
    uint64_t count = step > 0 && at < stop   ? divide_up((uint64_t)stop - (uint64_t)at, (uint64_t)step)
                     : step < 0 && at > stop ? divide_up((uint64_t)at - (uint64_t)stop, -(uint64_t)step)
                                             : 0;
    if (count > SANDBOX_LIMIT)
        vm_fail(vm, "a range has more than %d items", SANDBOX_LIMIT);
    value range = {.kind = KIND_RANGE};
    list_reserve(vm, &range, count);
    for (uint64_t i = 0; i < count; i++)
        list_push(vm, &range, integer_value((int64_t)((uint64_t)at + i * (uint64_t)step)));
    return range;
}

static void add_pairs(struct vm *vm, value *dict, value source)
{
    value pairs = source.kind == KIND_DICT ? dict_view(vm, source, KIND_ITEMS) : value_items(vm, source);
    for (size_t i = 0; i < pairs.count; i++) {
        value pair = value_items(vm, items_of(pairs)[i]);
        if (pair.count != 2)
            vm_fail(vm, "a dict is made of pairs");
        dict_set(vm, dict, items_of(pair)[0], items_of(pair)[1]);
    }
}

static value global_dict(struct vm *vm, const struct call *call)
{
    value dict = EMPTY_DICT, positional = call->rest.positional;
    if (positional.count > 1)
        vm_fail(vm, "a dict or namespace takes at most one positional argument");
    if (positional.count)
        add_pairs(vm, &dict, need_defined(vm, items_of(positional)[0]));
    add_pairs(vm, &dict, call->rest.keywords);
    return dict;
}

void builtin_namespace_set(struct vm *vm, value namespace, value name, value v)
{
    if (name.kind == KIND_STRING && str_at(name, 0) == '_')
        vm_fail(vm, "a namespace cannot hold '%.*s', which starts with an underscore", STR_SHOWN(name));
    dict_set(vm, &items_of(namespace)[NAMESPACE_DICT], name, v);
}

static value global_namespace(struct vm *vm, const struct call *call)
{
    value dict = global_dict(vm, call), namespace = LIST_OF(vm, KIND_NAMESPACE, EMPTY_DICT);
    for (size_t i = 0; i < dict.count; i += 2)
        builtin_namespace_set(vm, namespace, items_of(dict)[i], items_of(dict)[i + 1]);
    return namespace;
}

static value global_cycler(struct vm *vm, const struct call *call)
{
    if (!call->rest.positional.count)
        vm_fail(vm, "'cycler' needs items");
    return LIST_OF(vm, KIND_CYCLER, call->rest.positional, integer_value(0));
}

/* A joiner's state is what it returns next, and what it returns from then on. */
static value joiner_next(struct vm *vm, const struct call *call)
{
    (void)vm;
    value *state = items_of(call->self), result = state[0];
    state[0] = state[1];
    return result;
}

static value global_joiner(struct vm *vm, const struct call *call)
{
    static const struct builtin next = {"joiner", "", joiner_next, 0};
    return builtin_bind(
        vm, &next, LIST_OF(vm, KIND_TUPLE, EMPTY_STRING, value_or(call->argument[0], str_new(vm, ", "))));
}

static value global_raise_exception(struct vm *vm, const struct call *call)
{
    value message = print_str(vm, call->argument[0]);
    error_set(vm->error, SL_ERROR_TEMPLATE,
              "template line %d refuses the input: \"%.*s\"; change the input to suit it", vm->line,
              (int)MIN(message.count, 600), str_bytes(message));
    vm->refused = true;
    vm_escape(vm);
}

/* Local time, or SOURCE_DATE_EPOCH in UTC as its specification has it. */
static struct tm current_time(struct vm *vm, long *microseconds)
{
    const char *epoch = getenv("SOURCE_DATE_EPOCH");
    struct timespec now = {0};
    struct tm fields = {0};
    if (epoch && *epoch) {
        char *end;
        now.tv_sec = strtoll(epoch, &end, 10);
        if (*end || !gmtime_r(&now.tv_sec, &fields)) {
            error_set(vm->error, SL_ERROR_ARGUMENT,
                      "SOURCE_DATE_EPOCH is not a time; set it to seconds since 1970, or unset it");
            vm_escape(vm);
        }
    } else {
        clock_gettime(CLOCK_REALTIME, &now);
        localtime_r(&now.tv_sec, &fields);
    }
    *microseconds = now.tv_nsec / 1000;
    return fields;
}

/* One directive at a time, so that the text between them keeps its marks. */
static value global_strftime_now(struct vm *vm, const struct call *call)
{
    value format = need_string(vm, call->argument[0]), out = EMPTY_STRING;
    long microseconds;
    struct tm now = current_time(vm, &microseconds);
    for (size_t at = 0, end; at < format.count; at = end) {
        vm_spend(vm, 16);
        end = at + 1;
        if (str_at(format, at) != '%') {
            str_append(vm, &out, cut(format, at, end));
            continue;
        }
        end += str_at_any(format, end, "-_0^#");
        end += end < format.count;
        char directive[4] = "", text[128], letter = str_at(format, end - 1);
        memcpy(directive, str_bytes(format) + at, end - at);
        bool literal = str_is_literal(format, end - 1);
        if (letter == 'f')
            str_printf(vm, &out, literal, "%06ld", microseconds);
        else if (letter != 'z' && letter != 'Z') /* Python's datetime.now() has no zone */
            str_write(vm, &out, text, strftime(text, sizeof text, directive, &now), literal);
    }
    return out;
}

const struct builtin builtin_globals[] = {
    {"range", "start ?stop ?step", global_range, 0},
    {"dict", "*", global_dict, 0},
    {"namespace", "*", global_namespace, 0},
    {"cycler", "*", global_cycler, 0},
    {"joiner", "?sep", global_joiner, 0},
    {"raise_exception", "message", global_raise_exception, 0},
    {"strftime_now", "format", global_strftime_now, 0},
    {"lipsum", "", NULL, 0},
    {0},
};
