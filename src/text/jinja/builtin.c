/* Finding and calling builtins, and the methods of everything but strings. */
#include "text/jinja/builtin.h"

#include <string.h>

const struct builtin *builtin_find(const struct builtin *table, value name)
{
    for (char first = str_at(name, 0); table->name; table++)
        if (*table->name == first && str_is(name, table->name))
            return table;
    return NULL;
}

const struct builtin *builtin_filter(value name)
{
    const struct builtin *filter = builtin_find(builtin_scalar_filters, name);
    return filter ? filter : builtin_find(builtin_list_filters, name);
}

const struct builtin *builtin_test(value name)
{
    return builtin_find(builtin_tests, name);
}

void builtin_unknown(struct vm *vm, const char *sort, value name)
{
    vm_fail(vm, "the %s '%.*s' is not supported", sort, STR_SHOWN(name));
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
    return (value){0};
}

static void bind_arguments(struct vm *vm, const struct builtin *builtin, struct call *call)
{
    value positional = call->rest.positional, keywords = call->rest.keywords;
    size_t bound = 0;
    const char *name = builtin->parameters;
    for (size_t i = 0; *name; i++) {
        bool optional = *name == '?';
        name += optional;
        size_t length = strcspn(name, " ");
        call->argument[i] =
            i < positional.count ? items_of(positional)[i] : find_keyword(keywords, name, length);
        if (call->argument[i].kind != KIND_MISSING)
            bound++;
        else if (!optional)
            vm_fail(vm, "'%s' needs the argument '%.*s'", builtin->name, (int)length, name);
        name += length + (name[length] == ' ');
    }
    if (bound < positional.count + keywords.count / 2)
        vm_fail(vm, "'%s' takes only the arguments (%s)", builtin->name, builtin->parameters);
}

value builtin_call(struct vm *vm, const struct builtin *builtin, value self, struct arguments arguments)
{
    if (!builtin->run)
        vm_fail(vm, "'%s' is not supported", builtin->name);
    struct call call = {.self = self, .rest = arguments, .variant = builtin->variant};
    if (*builtin->parameters != '*')
        bind_arguments(vm, builtin, &call);
    vm_enter(vm);
    return builtin->run(vm, &call);
}

/* Values never change, so one is as good as its copy. */
static value method_copy(struct vm *vm, const struct call *call)
{
    (void)vm;
    return call->self;
}

static value method_view(struct vm *vm, const struct call *call)
{
    return dict_view(vm, call->self, call->variant);
}

static value method_get(struct vm *vm, const struct call *call)
{
    const value *item = dict_find(vm, call->self, need_hashable(vm, call->argument[0]));
    return item ? *item : value_or(call->argument[1], NONE);
}

static value method_count(struct vm *vm, const struct call *call)
{
    int64_t count = 0;
    for (size_t i = 0; i < call->self.count; i++)
        count += value_equal(vm, items_of(call->self)[i], call->argument[0]);
    return integer_value(count);
}

static value method_index(struct vm *vm, const struct call *call)
{
    for (uint32_t i = 0; i < call->self.count; i++)
        if (value_equal(vm, items_of(call->self)[i], call->argument[0]))
            return integer_value(i);
    vm_fail(vm, "'index' did not find the item");
}

static value method_next(struct vm *vm, const struct call *call)
{
    (void)vm;
    value items = items_of(call->self)[CYCLER_ITEMS];
    int64_t *position = &items_of(call->self)[CYCLER_POSITION].integer, current = *position;
    *position = (current + 1) % items.count;
    return items_of(items)[current];
}

static value method_reset(struct vm *vm, const struct call *call)
{
    (void)vm;
    items_of(call->self)[CYCLER_POSITION].integer = 0;
    return NONE;
}

/* The sandbox makes the methods that would change a dict undefined, even where it has such a key. */
enum { FORBIDDEN = -1 };

static const struct builtin dict_methods[] = {
    {"get", "key ?default", method_get, 0},
    {"items", "", method_view, KIND_ITEMS},
    {"keys", "", method_view, KIND_KEYS},
    {"values", "", method_view, KIND_VALUES},
    {"copy", "", method_copy, 0},
    {"clear", "", NULL, FORBIDDEN},
    {"pop", "", NULL, FORBIDDEN},
    {"popitem", "", NULL, FORBIDDEN},
    {"setdefault", "", NULL, FORBIDDEN},
    {"update", "", NULL, FORBIDDEN},
    {0},
};

static const struct builtin list_methods[] = {
    {"count", "value", method_count, 0},
    {"index", "value", method_index, 0},
    {"copy", "", method_copy, 0},
    {0},
};

static const struct builtin cycler_methods[] = {
    {"next", "", method_next, 0},
    {"reset", "", method_reset, 0},
    {0},
};

value builtin_method(struct vm *vm, value self, value name)
{
    const struct builtin *table = self.kind == KIND_DICT     ? dict_methods
                                  : self.kind == KIND_STRING ? builtin_string_methods
                                  : self.kind == KIND_CYCLER ? cycler_methods
                                  : is_indexable(self)       ? list_methods
                                                             : NULL;
    const struct builtin *method = table ? builtin_find(table, name) : NULL;
    if (!method)
        return (value){0};
    return method->variant == FORBIDDEN ? as_kind(name, KIND_UNDEFINED) : builtin_bind(vm, method, self);
}
