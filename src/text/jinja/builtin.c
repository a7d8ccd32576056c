/* Finding and calling builtins; the global functions; the tests. See also filters.c and methods.c. */
#include "text/jinja/builtin.h"

#include "text/jinja/operator.h"
#include "text/jinja/print.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

const struct builtin *builtin_find(const struct builtin *table, value name)
{
    for (char first = str_at(name, 0); table->name; table++)
        if (*table->name == first && str_is(name, table->name))
            return table;
    return NULL;
}

void builtin_unknown(struct vm *vm, const char *category, value name)
{
    vm_fail(vm, "the %s '%.*s' is not supported", category, STR_SHOWN(name));
}

value builtin_bind(struct vm *vm, const struct builtin *builtin, value self)
{
    return LIST_OF(vm, KIND_FUNCTION, pointer_value(builtin), self);
}

static value find_keyword(value keywords, const char *name, size_t length)
{
    for (size_t i = 0; i < keywords.count; i += 2) {
        value key = items_of(keywords)[i];
        if (key.count == length && memcmp(str_bytes(key), name, length) == 0)
            return items_of(keywords)[i + 1];
    }
    return MISSING;
}

static void bind_arguments(struct vm *vm, const struct builtin *builtin, struct jinja_call *call)
{
    value positional = call->rest.positional, keywords = call->rest.keywords;
    size_t bound = 0;
    const char *name = builtin->parameters;
    for (size_t i = 0; *name; i++) {
        bool optional = *name == '?';
        if (optional)
            name++;
        size_t length = strcspn(name, " ");
        call->argument[i] =
            i < positional.count ? items_of(positional)[i] : find_keyword(keywords, name, length);
        if (call->argument[i].kind != KIND_MISSING)
            bound++;
        else if (!optional)
            vm_fail(vm, "'%s' needs the argument '%.*s'", builtin->name, (int)length, name);
        name += length + strspn(name + length, " ");
    }
    if (bound < positional.count + keywords.count / 2)
        vm_fail(vm, "'%s' takes only the arguments (%s)", builtin->name, builtin->parameters);
}

value builtin_call(struct vm *vm, const struct builtin *builtin, value self, struct jinja_args arguments)
{
    if (!builtin->run)
        vm_fail(vm, "'%s' is not supported", builtin->name);
    struct jinja_call call = {.self = self, .rest = arguments, .variant = builtin->variant};
    if (*builtin->parameters != '*')
        bind_arguments(vm, builtin, &call);
    vm_enter(vm);
    return builtin->run(vm, &call);
}

/* ---- Global functions ---- */

static value global_range(struct vm *vm, const struct jinja_call *call)
{
    enum { SANDBOX_LIMIT = 100000 };
    bool has_start = call->argument[1].kind != KIND_MISSING;
    int64_t at = has_start ? need_integer(vm, call->argument[0]) : 0;
    int64_t stop = need_integer(vm, call->argument[has_start ? 1 : 0]);
    int64_t step = integer_or(vm, call->argument[2], 1);
    if (!step)
        vm_fail(vm, "a range's step is zero");
    uint64_t count = 0;
    if (step > 0 && at < stop)
        count = divide_up((uint64_t)stop - (uint64_t)at, (uint64_t)step);
    else if (step < 0 && at > stop)
        count = divide_up((uint64_t)at - (uint64_t)stop, -(uint64_t)step);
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

static value global_dict(struct vm *vm, const struct jinja_call *call)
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

static value global_namespace(struct vm *vm, const struct jinja_call *call)
{
    value dict = global_dict(vm, call), namespace = LIST_OF(vm, KIND_NAMESPACE, EMPTY_DICT);
    for (size_t i = 0; i < dict.count; i += 2)
        builtin_namespace_set(vm, namespace, items_of(dict)[i], items_of(dict)[i + 1]);
    return namespace;
}

static value global_cycler(struct vm *vm, const struct jinja_call *call)
{
    if (!call->rest.positional.count)
        vm_fail(vm, "'cycler' needs items");
    return LIST_OF(vm, KIND_CYCLER, call->rest.positional, integer_value(0));
}

/* A joiner's state is a pair: what the next call returns, and what every later call returns. */
static value joiner_next(struct vm *vm, const struct jinja_call *call)
{
    (void)vm;
    value *state = items_of(call->self), result = state[0];
    state[0] = state[1];
    return result;
}

static value global_joiner(struct vm *vm, const struct jinja_call *call)
{
    static const struct builtin next = {"joiner", "", joiner_next, 0};
    return builtin_bind(
        vm, &next, LIST_OF(vm, KIND_TUPLE, EMPTY_STRING, value_or(call->argument[0], str_new(vm, ", "))));
}

static value global_raise_exception(struct vm *vm, const struct jinja_call *call)
{
    value message = print_str(vm, call->argument[0]);
    error_set(vm->error, SL_ERROR_TEMPLATE,
              "template line %d refuses the input: \"%.*s\"; change the input to suit it", vm->line,
              (int)MIN(message.count, 600), str_bytes(message));
    vm->refused = true;
    vm_abort(vm);
}

/* The local time or, if SOURCE_DATE_EPOCH is set, that time in UTC. */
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
            vm_abort(vm);
        }
    } else {
        clock_gettime(CLOCK_REALTIME, &now);
        localtime_r(&now.tv_sec, &fields);
    }
    *microseconds = now.tv_nsec / 1000;
    return fields;
}

/* Formats one directive at a time, so that the text between directives keeps its marks. */
static value global_strftime_now(struct vm *vm, const struct jinja_call *call)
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
        if (str_at_any(format, end, "-_0^#"))
            end++;
        end = MIN(end + 1, format.count);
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

/* ---- Tests: what can follow `is` ---- */

/* Sets of kinds, as bit masks. */
#define ONLY(kind) (1 << (kind))
#define KINDS(first, last) (ONLY((last) + 1) - ONLY(first))

static value test_kind(struct vm *vm, const struct jinja_call *call)
{
    (void)vm;
    return boolean_value(ONLY(call->self.kind) & call->variant);
}

static value test_boolean(struct vm *vm, const struct jinja_call *call)
{
    (void)vm;
    return boolean_value(call->self.kind == KIND_BOOLEAN && call->self.integer == call->variant);
}

static value test_escaped(struct vm *vm, const struct jinja_call *call)
{
    (void)vm;
    return boolean_value(call->self.kind == KIND_STRING && call->self.safe);
}

static value test_operator(struct vm *vm, const struct jinja_call *call)
{
    return operator_apply(vm, call->variant, call->self, call->argument[0]);
}

static value test_remainder(struct vm *vm, const struct jinja_call *call)
{
    value remainder =
        operator_apply(vm, OP_MODULO, call->self, value_or(call->argument[0], integer_value(2)));
    return boolean_value(value_equal(vm, remainder, integer_value(call->variant)));
}

static value test_sameas(struct vm *vm, const struct jinja_call *call)
{
    value a = call->self, b = call->argument[0];
    if (a.kind != b.kind)
        return boolean_value(false);
    if (a.kind < KIND_UNDEFINED)
        return boolean_value(value_equal(vm, a, b));
    return boolean_value(a.block == b.block && a.start == b.start && a.count == b.count);
}

static value test_known(struct vm *vm, const struct jinja_call *call)
{
    (void)vm;
    const struct builtin *table = call->variant ? builtin_tests : builtin_filters;
    return boolean_value(call->self.kind == KIND_STRING && builtin_find(table, call->self));
}

/* Jinja's Undefined defines iteration, indexing and calling, if only to raise, so it passes those tests. */
const struct builtin builtin_tests[] = {
    {"defined", "", test_kind, ~ONLY(KIND_UNDEFINED)},
    {"undefined", "", test_kind, ONLY(KIND_UNDEFINED)},
    {"none", "", test_kind, ONLY(KIND_NONE)},
    {"boolean", "", test_kind, ONLY(KIND_BOOLEAN)},
    {"integer", "", test_kind, ONLY(KIND_INTEGER)},
    {"float", "", test_kind, ONLY(KIND_FLOAT)},
    {"number", "", test_kind, KINDS(KIND_BOOLEAN, KIND_FLOAT)},
    {"string", "", test_kind, ONLY(KIND_STRING)},
    {"mapping", "", test_kind, ONLY(KIND_DICT)},
    {"sequence", "", test_kind, KINDS(KIND_UNDEFINED, KIND_RANGE) | ONLY(KIND_DICT)},
    {"iterable", "", test_kind, KINDS(KIND_UNDEFINED, KIND_GENERATOR) | ONLY(KIND_LOOP)},
    {"callable", "", test_kind, KINDS(KIND_LOOP, KIND_FUNCTION) | ONLY(KIND_UNDEFINED)},
    {"true", "", test_boolean, true},
    {"false", "", test_boolean, false},
    {"escaped", "", test_escaped, 0},
    {"even", "", test_remainder, 0},
    {"odd", "", test_remainder, 1},
    {"divisibleby", "num", test_remainder, 0},
    {"sameas", "other", test_sameas, 0},
    {"lower", "", method_is_case, CASE_LOWER},
    {"upper", "", method_is_case, CASE_UPPER},
    {"filter", "", test_known, false},
    {"test", "", test_known, true},
    {"in", "seq", test_operator, OP_IN},
    {"==", "other", test_operator, OP_EQUAL},
    {"eq", "other", test_operator, OP_EQUAL},
    {"equalto", "other", test_operator, OP_EQUAL},
    {"!=", "other", test_operator, OP_NOT_EQUAL},
    {"ne", "other", test_operator, OP_NOT_EQUAL},
    {"<", "other", test_operator, OP_LESS},
    {"lt", "other", test_operator, OP_LESS},
    {"lessthan", "other", test_operator, OP_LESS},
    {"<=", "other", test_operator, OP_LESS_EQUAL},
    {"le", "other", test_operator, OP_LESS_EQUAL},
    {">", "other", test_operator, OP_GREATER},
    {"gt", "other", test_operator, OP_GREATER},
    {"greaterthan", "other", test_operator, OP_GREATER},
    {">=", "other", test_operator, OP_GREATER_EQUAL},
    {"ge", "other", test_operator, OP_GREATER_EQUAL},
    {0},
};
